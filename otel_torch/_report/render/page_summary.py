"""The words at the top of the HTML page: where the time went, and a card for each finding."""

from __future__ import annotations

from otel_torch._common.step_work import describe_rate
from otel_torch._report.model import OTHER, WHOLE_STEP
from otel_torch._report.render.hangs import wait_lines
from otel_torch._report.render.tables import Json, wall_time_shares
from otel_torch._report.render.verdict import CAUSE_NAMES
from otel_torch._report.render.wording import capital, listed, milliseconds, phase_name

ENDINGS = ("crash", "hang")

_MOST_STACKS, _STACK_LINES, _LONGEST_LINE = 8, 60, 500


def figures(report: Json) -> list[tuple[str, str, str]]:
    """The name, value and meaning of each figure that is known."""
    whole, rates, requests = sum(report["wall_time_ms"].values()), report["throughput"], report["inference"]
    latency, first_token = (
        (requests or {}).get(key) or {} for key in ("latency_ms", "time_to_first_token_ms")
    )
    share = "{:.0%}".format
    rows = [
        ("Wall time", whole if report["steps"] or requests else None, milliseconds, "first span to last"),
        ("Goodput", report["goodput"] if report["steps"] else None, share, "of it was training"),
        ("Typical step", report["step_ms"], milliseconds, "after warm-up"),
        ("Ideal step", report["ideal_step_ms"], milliseconds, "with the faults mended"),
        ("Latency", latency.get("p50"), milliseconds, "of the median request"),
        ("First token", first_token.get("p50"), milliseconds, "of the median request"),
        ("Requests", (requests or {}).get("requests_per_s"), describe_rate, "a second"),
        ("Samples", rates["samples_per_s"], describe_rate, "a second"),
        ("Tokens", rates["tokens_per_s"], describe_rate, "a second"),
        ("MFU", rates["mfu"], "{:.1%}".format, "of peak FLOPS"),
    ]
    return [(name, worded(value), meaning) for name, value, worded, meaning in rows if value is not None]


def wall_time_parts(report: Json) -> list[Json]:
    """The causes are those of training, so a run without steps has none."""
    times = report["wall_time_ms"]
    return [
        {"name": CAUSE_NAMES[cause], "share": share, "text": f"{share:.0%} · {milliseconds(times[cause])}"}
        for cause, share in wall_time_shares(report).items()
        if report["steps"]
    ]


def finding_card(finding: Json, verdict: str) -> Json:
    """The advice stands by itself, and the verdict is not said twice."""
    kind, cost, advice = finding["kind"], finding["cost_ms_per_step"], finding["advice"] or ""
    has_phase = kind != "restart" and finding["phase"] not in (OTHER, WHOLE_STEP)
    return {
        "kind": kind,
        "title": capital(kind.replace("_", " ")),
        "ranks": finding["ranks"],
        "phase": phase_name(finding["phase"]),
        "tags": [listed("rank", finding["ranks"])] * bool(finding["ranks"]) + [finding["phase"]] * has_phase,
        "cost": "" if cost is None else f"{milliseconds(cost)} a step",
        "message": "" if finding["message"] == verdict else finding["message"].removesuffix(advice).strip(),
        "advice": advice,
        "code": finding["code"],
        "waits": list(wait_lines(finding["details"])),
        "stacks": _stacks(finding),
        "traces": finding["trace_ids"],
    }


def trace_title(finding: Json) -> str:
    """For a timeline that is no finished step's."""
    if finding["kind"] not in ENDINGS:
        return "Outside the steps"
    return f"Step {finding['steps'][0]}, where it stopped" if finding["steps"] else "Where it stopped"


def _stacks(finding: Json) -> list[Json]:
    """Each distinct stack, with the culprit's first."""
    details = finding["details"]
    groups = details.get("stacks", [{"ranks": finding["ranks"], "stack": details.get("stack")}])
    groups = [group for group in groups if group["stack"]]
    stacks = [
        {
            "title": f"Stack of {listed('rank', group['ranks'])}" if group["ranks"] else "Stack",
            "lines": [line[:_LONGEST_LINE] for line in group["stack"].splitlines()[-_STACK_LINES:]],
        }
        for group in groups[:_MOST_STACKS]
    ]
    if others := [rank for group in groups[_MOST_STACKS:] for rank in group["ranks"]]:
        stacks.append({"title": f"Stacks of {listed('rank', others)}", "lines": ["These are in --json."]})
    return stacks
