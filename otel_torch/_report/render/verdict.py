"""The report's first line: the largest loss, whatever its kind, or else where a step's time goes."""

from __future__ import annotations

from statistics import fmean

from otel_torch._common.names import Cause, Kind
from otel_torch._report.analysis import state, wall_time
from otel_torch._report.analysis.inference import Inference
from otel_torch._report.analysis.report import Report
from otel_torch._report.model import EVALUATION, MS, STALL
from otel_torch._report.render.crashes import restart_reasons
from otel_torch._report.render.messages import message
from otel_torch._report.render.wording import capital, counted, duration, joined, milliseconds, place

CAUSE_NAMES = {
    wall_time.STARTUP: "start-up",
    wall_time.TRAINING: "training",
    EVALUATION: "evaluation",
    Cause.CHECKPOINT: "checkpoints",
    Cause.COMPILE: "compilation",
    Cause.GC: "garbage collection",
    Cause.LOADER_START: "starting loaders",
    STALL: "stalls",
    wall_time.RESTART: "restarts",
    wall_time.REPEATED: "repeated steps",
    wall_time.BETWEEN_STEPS: "time between steps",
    wall_time.SHUTDOWN: "time after the last step",
}
_EXPOSED = "communication that compute does not hide"
# Fewer steps cannot tell a fault from chance.
_FEW_STEPS = 5
_NOTABLE_SHARE = 0.25
# Any job takes seconds to start and to end, however short it is.
_NOTABLE_AT_EITHER_END = 30_000 * MS
_LARGEST_PARTS = 3


def verdict(report: Report) -> str:
    run = report.run
    if report.findings:
        first = report.findings[0]
        rest = message(report, first) + _restarts(report)
        lost = float("inf") if first.cost_ms_per_step is None else first.cost_ms_per_step * MS * run.steps_run
    else:
        rest, lost = _without_findings(report), 0
    losses = _losses_without_a_finding(report)
    cause = max(losses, key=losses.__getitem__, default="")
    if not len(run.steps) or not cause or losses[cause] <= max(lost, _NOTABLE_SHARE * report.duration):
        return rest
    share = losses[cause] / report.duration
    return capital(f"{share:.0%} of the run, {duration(losses[cause])}, went on {cause}. {rest}")


def _restarts(report: Report) -> str:
    """An attempt that died is worth a mention, however little it cost."""
    restart = next((each for each in report.findings[1:] if each.kind == "restart"), None)
    return "" if restart is None else f" The job restarted.{restart_reasons(report, restart)}"


def _losses_without_a_finding(report: Report) -> dict[str, float]:
    times = dict(report.wall_time)
    for cause in (wall_time.TRAINING, wall_time.RESTART, wall_time.REPEATED, STALL):
        del times[cause]
    for finding in report.findings:
        cause = finding.details.get("cause", "")
        if "discarded_fetches" in finding.details:
            cause = wall_time.STARTUP
        elif finding.details.get("between_steps"):
            cause = wall_time.BETWEEN_STEPS
        if cause in times:
            times[cause] -= (finding.cost_ms_per_step or 0) * MS * report.run.steps_run
    for cause in (wall_time.STARTUP, wall_time.SHUTDOWN):
        times[cause] *= times[cause] >= _NOTABLE_AT_EITHER_END
    losses = {CAUSE_NAMES[cause]: time for cause, time in times.items()}
    # Without a finding, the step's parts tell of communication.
    if report.findings and report.by_rank and not report.run.host_clock:
        losses[_EXPOSED] = fmean(row.communication_ms for row in report.by_rank) * MS * report.run.steps_run
    return losses


def _without_findings(report: Report) -> str:
    run = report.run
    if report.inference is not None:
        return _of_inference(report.inference)
    if len(run.spans.rows_of(Kind.DUMP)) == len(run.spans):
        return "The Flight Recorder dumps show no hang. They cannot say whether the job then finished."
    if not len(run.steps):
        return "There are no finished training steps in this run."
    if (measured := run.steps.count[~run.steps.warm_up].sum()) < _FEW_STEPS:
        return f"With only {counted(measured, 'step')} after warm-up, it is too early to tell."
    step = f"a typical step takes {duration(run.step_time)}"
    if run.host_clock:
        return capital(
            f"{step}. Where it goes is not known, since spans have the host's clock and not the device's."
        )
    parts = {
        place(phase): fmean(row.phases_ms[phase] or 0 for row in report.by_rank)
        for phase in report.by_rank[0].phases_ms
    }
    parts["in pauses"] = fmean(row.paused_ms for row in report.by_rank)
    parts[f"in {_EXPOSED}"] = fmean(row.communication_ms for row in report.by_rank)
    parts["waiting for other ranks"] = fmean(row.waiting_ms for row in report.by_rank)
    whole, largest = sum(parts.values()), sorted(parts, key=lambda part: -parts[part])[:_LARGEST_PARTS]
    shares = joined([f"{parts[part] / whole:.0%} {part}" for part in largest if parts[part] > whole / 20])
    nothing = "No rank is slow or stuck" if len(run.ranks) > 1 else "Nothing stands out"
    if report.state not in (state.RUNNING, state.FINISHED):
        nothing = f"{nothing.removesuffix(' or stuck')} in the steps that are here"
    return f"{nothing}: {step}{f', with {shares}' if shares else ''}."


def _of_inference(inference: Inference) -> str:
    parts = [counted(inference.requests, "request")]
    if inference.failed:
        parts[0] += f" ({inference.failed:,} failed)"
    if latency := inference.latency_ms:
        parts.append(f"typically {milliseconds(latency['p50'])} each ({milliseconds(latency['p99'])} at p99)")
    if first_token := inference.time_to_first_token_ms:
        parts.append(f"{milliseconds(first_token['p50'])} to the first token")
    if inference.tokens_per_s is not None:
        parts.append(f"{inference.tokens_per_s:,.1f} tokens a second")
    return f"Inference, with no finished training steps: {', '.join(parts)}."
