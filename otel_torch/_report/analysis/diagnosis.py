"""Goes from what is slow or dead to its cause: the line of code, memory, the loss, hardware or a setting."""

from __future__ import annotations

from otel_torch._report.analysis.contrasts import find_contrasts, find_pause_contrasts
from otel_torch._report.analysis.crashes import CRASH
from otel_torch._report.analysis.hardware import find_hardware
from otel_torch._report.analysis.lines import Comparison, add_code
from otel_torch._report.analysis.losses import find_not_finite
from otel_torch._report.analysis.memory import add_memory_facts, find_memory_growth
from otel_torch._report.analysis.settings import find_settings
from otel_torch._report.analysis.suspects import Suspect
from otel_torch._report.model import Finding, Run


def diagnose(
    run: Run, findings: list[Finding], suspects: list[Suspect]
) -> tuple[list[Finding], list[Comparison]]:
    """The findings with their causes added, and the stack samples that were compared."""
    contrasts, growths = find_contrasts(run, findings, suspects), list(find_memory_growth(run))
    pauses = find_pause_contrasts(run, findings, suspects)
    comparisons = [add_code(run, contrast) for contrast in (*contrasts, *pauses)]
    for finding in findings:
        if finding.kind == CRASH:
            add_memory_facts(run, finding, growths)
    causes = [*find_not_finite(run), *growths, *find_hardware(run, contrasts)]
    return [*find_settings(run, findings), *causes], [each for each in comparisons if each.slow.times]
