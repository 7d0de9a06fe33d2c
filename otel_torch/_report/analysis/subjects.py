"""Says what a finding is about, so that one fault is known again in another run or at a later time.

A fault's kind depends on the steps at hand: a rank that slows down is a `slowdown` while its healthy steps
are there, and a `straggler` after that.
"""

from __future__ import annotations

from otel_torch._report.model import COMPUTE, Finding

DELAYS = ("straggler", "slowdown", "slow_steps")
# The details that tell findings of one kind apart.
_VARIETIES = ("cause", "setting", "memory", "problem")

Subject = tuple[object, ...]


def subjects_of(finding: Finding) -> set[Subject]:
    details = finding.details
    if finding.kind not in DELAYS:
        variety = next((details[key] for key in _VARIETIES if details.get(key)), finding.phase)
        return {(finding.kind, variety)}
    ranks = [] if details.get("pattern") == "moving" else finding.ranks
    phase = "compute" if finding.phase in COMPUTE else finding.phase
    return {("delay", phase, rank) for rank in ranks} or {("delay", phase)}
