"""Puts causes into words: the line of code, memory, the loss, hardware and settings, and what to try."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

from otel_torch._report.analysis.hardware import GPU_ERRORS, GPU_THROTTLED, SHORT_OF_CPU
from otel_torch._report.analysis.memory import DEVICE, HOST
from otel_torch._report.model import Finding
from otel_torch._report.render.hangs import hang_advice
from otel_torch._report.render.wording import (
    capital,
    counted,
    duration,
    joined,
    listed,
    milliseconds,
    place,
    size,
    when,
)

# By the setting, the problem or the memory in a finding's details, or else by its kind.
_ADVICE = {
    "input_bound": "More loader workers, prefetching or faster storage would help.",
    "not_finite": "Check that step's batch and learning rate, and resume from a checkpoint before it.",
    HOST: "Look for a list or cache that grows, or a dataset of Python objects that each worker copies.",
    DEVICE: "Look for tensors that are kept from step to step, such as a loss saved without detach().",
    SHORT_OF_CPU: "Give it more cores, or move what else runs on them.",
    GPU_THROTTLED: "Check its cooling and power limit with nvidia-smi -q, or move the job off that GPU.",
    GPU_ERRORS: "Move the job off that GPU, and look for Xid errors in dmesg.",
    "anomaly_mode": "Turn it off with torch.autograd.set_detect_anomaly(False), or remove detect_anomaly().",
    "CUDA_LAUNCH_BLOCKING": "Unset CUDA_LAUNCH_BLOCKING, which is only for debugging.",
    "no_sync": "Run all but the last micro-batch inside model.no_sync().",
    "persistent_workers": "Give the DataLoader persistent_workers=True, which keeps them running.",
    "num_workers": "Give the DataLoader num_workers above 0, so that it loads while the model trains.",
    "num_threads": "Set OMP_NUM_THREADS or torch.set_num_threads() to each rank's share of the cores.",
    "recompiling": "Keep what changes constant, as by padding, or compile with dynamic=True.",
}
_ADVISED_BY = {"setting": "setting", "hardware": "problem", "memory_growth": "memory"}
_SETTINGS = {
    "anomaly_mode": "Autograd's anomaly mode is on{on}, so each operator saves a traceback.",
    "CUDA_LAUNCH_BLOCKING": "CUDA_LAUNCH_BLOCKING=1 is set{on}, so the host waits for every kernel.",
    "no_sync": "Gradients are reduced {reductions} times for each update, once in every micro-batch.",
    "persistent_workers": "Each epoch waits up to {longest} for new loader workers{on}, {when}.",
    "num_workers": "The loader has no workers, so each batch is made while training waits.",
    "num_threads": "torch runs {threads} threads on {cores:g} cores{on}, and training waits for a core "
    "{wait_share:.0%} of the time.",
    "recompiling": "torch.compile recompiled {function} in {count} steps{on}.",
}
_COUNTERS = {
    "uncorrected_errors": "uncorrected memory error",
    "corrected_errors": "corrected memory error",
    "pcie_replays": "PCIe replay",
}
_OFTEN = 0.1


def advice(finding: Finding) -> str | None:
    if finding.kind == "hang":
        return hang_advice(finding.details)
    return _ADVICE.get(
        finding.details[_ADVISED_BY[finding.kind]] if finding.kind in _ADVISED_BY else finding.kind
    )


def in_code(finding: Finding) -> str:
    """As in ", in `decode` at dataset.py:88"."""
    if not finding.code:
        return ""
    first, at = finding.code[0], "just before" if finding.details.get("just_before") else "at"
    function = "" if first["function"] == "<module>" else f" in `{first['function']}`"
    rival = " while another thread holds the GIL" if finding.details.get("other_thread") else ""
    return f",{rival}{function} {at} {PurePath(first['file']).name}:{first['line']}"


def memory_growth(finding: Finding, many: bool) -> tuple[str, str]:
    details = finding.details
    worst = f"Rank {details['rank']}" if len(finding.ranks) > 1 else "It"
    text = (
        f"{capital(details['memory'])} memory grows steadily{_on(finding, many)}. {worst} gains "
        f"{size(details['bytes_per_step'])} a step, or {size(details['bytes_per_s'] * 60)} a minute, and has "
        f"reached {_held(details)}."
    )
    if (left := details["runs_out_in_s"]) is not None:
        text += f" At that rate it runs out about {duration(left * 1e9)} after step {finding.steps[0]}."
    return _completed(text, finding)


def memory_in_crash(details: dict[str, Any]) -> str:
    """Empty if memory had nothing to do with it."""
    rate, was_killed = details.get("growth_bytes_per_s"), "near_limit" in details
    if "memory" not in details or (was_killed and not (rate or details["near_limit"])):
        return ""
    facts = [f"asked for {size(details['requested_bytes'])}"] if details["requested_bytes"] else []
    facts += [f"held {_held(details)}"] if details["held_bytes"] else []
    text = f" It {joined(facts)}." if facts else ""
    if details.get("near_limit"):
        free = size(details["free_bytes"])
        text += f" It was near its memory limit, with {free} free, so it probably ran out of memory."
    if rate:
        text += f" Its {details['memory']} memory had been growing by {size(rate * 60)} a minute."
    elif details["held_bytes"]:
        text += f" Its {details['memory']} memory had shown no steady growth."
    return text


def _held(details: dict[str, Any]) -> str:
    return size(details["held_bytes"]) + (f" of {size(limit)}" if (limit := details["limit_bytes"]) else "")


def not_finite(finding: Finding, many: bool) -> tuple[str, str]:
    details = finding.details
    value, who = "NaN" if details["value"] == "nan" else "infinite", f", first{_on(finding, many)}" * many
    text = f"The loss became {value} in step {finding.steps[0]}{who}."
    if details["recovered"]:
        text += f" It was not finite in {counted(details['step_count'], 'step')}, and is finite again."
    return _completed(text, finding)


def hardware(finding: Finding, many: bool) -> tuple[str, str]:
    details, who, is_one = finding.details, listed("rank", finding.ranks), len(finding.ranks) == 1
    verb, gpus = ("is", f"The GPU of {who}") if is_one else ("are", f"The GPUs of {who}")
    if details["problem"] == SHORT_OF_CPU:
        share, usual, cores = details["wait_share"], details["usual_wait_share"], details["cores"]
        text = f"{capital(who)} {verb} short of CPU: training waits for a core {share:.0%} of the time"
        text += "." if usual is None else f", against {usual:.0%} otherwise."
        if (throttled := details["throttled_share"] or 0) >= _OFTEN and cores:
            text += f" The cgroup uses up its quota of {cores:g} cores in {throttled:.0%} of its periods."
    elif details["problem"] == GPU_THROTTLED:
        heat = "" if details["temperature_c"] is None else f", at {details['temperature_c']:.0f} °C"
        text = (
            f"{gpus} {verb} throttled ({', '.join(details['reasons']).replace('_', ' ')}): "
            f"{details['clock_mhz']:.0f} MHz against {details['usual_clock_mhz']:.0f} MHz{heat}."
        )
    else:
        text = f"{gpus} reported {counted(details['count'], _COUNTERS[details['counter']])} during the run."
    if many and len(details["machines"]) == 1 and details["machines"][0]:
        text += f" The machine is {details['machines'][0]}."
    return _completed(text, finding)


def setting(finding: Finding, many: bool) -> tuple[str, str]:
    details = finding.details
    words = {**details, "on": _on(finding, many), "when": when(finding.steps)}
    words["longest"] = milliseconds(details.get("longest_ms", 0))
    text = _SETTINGS[details["setting"]].format_map(words)
    if details.get("reason"):
        text += f" The last reason was: {details['reason']}."
    return _completed(text, finding)


def _on(finding: Finding, many: bool) -> str:
    return f" on {listed('rank', finding.ranks)}" if many and finding.ranks else ""


def _completed(text: str, finding: Finding) -> tuple[str, str]:
    if other := finding.details.get("explains"):
        lost = milliseconds(other["cost_ms_per_step"])
        text += f" That explains the {lost} a step lost {place(other['phase'])}."
    return text, f" {advice(finding)}"
