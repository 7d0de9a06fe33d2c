"""A comparison of two runs, as the public JSON of `compare --json` and as text that is made from it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from otel_torch._report.analysis import state
from otel_torch._report.analysis.comparison import Comparison, Pair, Times
from otel_torch._report.analysis.intervals import CONFIDENCE, Change
from otel_torch._report.analysis.lines import Grown
from otel_torch._report.analysis.report import Report
from otel_torch._report.analysis.setup_facts import BATCH_SIZE, RANKS
from otel_torch._report.model import MS
from otel_torch._report.render.as_json import finding_as_json, plain
from otel_torch._report.render.messages import message
from otel_torch._report.render.notes import notes
from otel_torch._report.render.tables import Json, Table, number
from otel_torch._report.render.terminal import joined_blocks, table_lines, wrapped
from otel_torch._report.render.wording import (
    counted,
    duration,
    joined,
    phase_name,
    places,
)

SLOWER, FASTER, SAME = "slower", "faster", "not_distinguishable"
_LONGEST_VALUE = 60


def comparison_as_json(comparison: Comparison) -> Json:
    a, b, slowdown = comparison.reports.a, comparison.reports.b, comparison.slowdown
    fields = {
        "verdict": _verdict(comparison),
        "result": _result(slowdown),
        "step_change": comparison.step.change.value,
        "interval": list(comparison.step.change[1:]),
        "confidence": CONFIDENCE,
        "phase": next(iter(comparison.changed_phases), None),
        "phases": {name: _phase(times) for name, times in comparison.phases.items()},
        "work_differs": comparison.other_work is not None,
        "throughput_change": _inverse(slowdown).value,
        "throughput_interval": list(_inverse(slowdown)[1:]),
        "throughput": _throughput(comparison),
        "memory_bytes": {name: vars(pair) for name, pair in comparison.memory.items()},
        "code": [_grown(each) for each in comparison.grown],
        "findings_came": [finding_as_json(each, message(b, each)) for each in comparison.came],
        "findings_went": [finding_as_json(each, message(a, each)) for each in comparison.went],
        "setup": {name: vars(pair) for name, pair in comparison.setup.items()},
        "a": _side(a, comparison.step.a),
        "b": _side(b, comparison.step.b),
    }
    return {name: plain(value) for name, value in fields.items()}


def _result(change: Change) -> str:
    return SLOWER if change.low > 0 else FASTER if change.high < 0 else SAME


def _inverse(change: Change) -> Change:
    value, low, high = (1 / (1 + each) - 1 for each in change)
    return Change(value, high, low)


def _phase(times: Times) -> Json:
    return {
        "a_ms": times.a / MS,
        "b_ms": times.b / MS,
        "change_ms": (times.b - times.a) / MS,
        "change": times.change.value if times.a and times.b else None,
        "interval": list(times.change[1:]) if times.a and times.b else None,
    }


def _grown(grown: Grown) -> Json:
    function, line, file = grown.frame
    return {"file": file, "line": line, "function": function, "a_ms": grown.before_ms, "b_ms": grown.after_ms}


def _throughput(comparison: Comparison) -> Json:
    step, work, reports = comparison.step, comparison.other_work, comparison.reports
    rates: Json = {
        f"{unit}_per_s": {"a": each.a * 1e9 / max(step.a, 1), "b": each.b * 1e9 / max(step.b, 1)}
        for unit, each in {"steps": Pair(1.0, 1.0), **comparison.work}.items()
        if unit != "batches" or (work and work.unit == unit)
    }
    mfu = {"a": reports.a.throughput.mfu, "b": reports.b.throughput.mfu}
    return rates | ({"mfu": mfu} if any(mfu.values()) else {})


def _side(report: Report, step: float) -> Json:
    run = report.run
    return {
        "run_id": run.id,
        "state": report.state,
        "steps": round(run.steps.weight[run.steps.measured()].sum()),
        "step_ms": step / MS,
        "goodput": report.goodput,
        "notes": notes(report),
    }


def _verdict(comparison: Comparison) -> str:
    step, work, phases = comparison.step, comparison.other_work, comparison.changed_phases
    times = f"{duration(step.b)} against {duration(step.a)}"
    where = f" Most of the change is {places(phases)}." if phases else ""
    if work is None:
        text = f"{_judgement(step.change, '')}: a step takes {times}.{where}"
    else:
        setup = {name: pair for name, pair in comparison.setup.items() if name in (BATCH_SIZE, RANKS)}
        pairs = [f"{name} ({pair.b} against {pair.a})" for name, pair in setup.items()]
        rates = _throughput(comparison)[f"{work.unit}_per_s"]
        text = (
            f"{_judgement(comparison.slowdown, ' for the same work')}: its throughput is "
            f"{number(rates['b'])} {work.unit} a second against {number(rates['a'])}. The runs differ in "
            f"{joined(pairs) or f'the {work.unit} in a step'}, and a step takes {times} "
            f"({step.change.value:+.1%}).{where}"
        )
    for name, report in (("A", comparison.reports.a), ("B", comparison.reports.b)):
        text += {state.FAILED: f" {name} failed.", state.STUCK: f" {name} is stuck."}.get(report.state, "")
    return text


def _judgement(change: Change, basis: str) -> str:
    interval = f"{CONFIDENCE:.0%} interval"
    if (result := _result(change)) == SAME:
        bounds = f"{change.low:+.1%} to {change.high:+.1%}"
        return f"B is not distinguishable from A{basis} ({change.value:+.1%}, {interval} {bounds})"
    # "50% faster" could mean either a half or two thirds of the time.
    low, high = sorted(map(abs, (change.low, change.high)))
    amount = f"{abs(change.value):.1%} {'more' if result == SLOWER else 'less'} time"
    return f"B is {result} than A{basis}, and takes {amount} ({interval} {low:.1%} to {high:.1%})"


def comparison_as_text(fields: Json) -> str:
    sides = {"A": fields["a"], "B": fields["b"]}
    runs = [
        f"{name}: run {side['run_id']}, {counted(side['steps'], 'step')} after warm-up, "
        f"goodput {side['goodput']:.0%}."
        for name, side in sides.items()
    ]
    blocks = [[fields["verdict"]], runs, *(table_lines(table) for table in _tables(fields) if table.rows)]
    lists = {
        "Findings that came": [f"{each['kind']}: {each['message']}" for each in fields["findings_came"]],
        "Findings that went": [f"{each['kind']}: {each['message']}" for each in fields["findings_went"]],
    }
    blocks += [_listed(title, items) for title, items in lists.items() if items]
    setup = [[name, _value(pair["a"]), _value(pair["b"])] for name, pair in fields["setup"].items()]
    differences = Table("What differs in set-up", ["", "A", "B"], "<<<", setup)
    blocks.append(table_lines(differences) if setup else ["Nothing that was recorded differs in set-up."])
    if remarks := [f"{name}: {note}" for name, side in sides.items() for note in side["notes"]]:
        blocks.append(_listed("Notes", remarks))
    return joined_blocks(blocks)


def _listed(title: str, items: list[str]) -> list[str]:
    return [title, *(line for item in items for line in wrapped("  - ", item))]


def _tables(fields: Json) -> Iterator[Table]:
    rows = []
    for name, phase in fields["phases"].items():
        is_sure = phase["interval"] is None or not phase["interval"][0] <= 0 <= phase["interval"][1]
        change = f"{phase['change_ms']:+,.2f}"
        rows.append(
            [
                phase_name(name),
                number(phase["a_ms"]),
                number(phase["b_ms"]),
                change if is_sure else f"({change})",
            ]
        )
    caption = "Each is for the rank that takes longest. A change in brackets may be chance."
    yield Table("Phases (ms in a step)", ["", "A", "B", "change"], "<>>>", rows, caption)
    rates = {name.replace("_per_s", " a second"): pair for name, pair in fields["throughput"].items()}
    yield _pairs("Throughput", rates, 1)
    peaks = {name.replace("_", ", "): pair for name, pair in fields["memory_bytes"].items()}
    yield _pairs("Memory (the most MB on any rank)", peaks, 1e6)
    lines = {
        f"{PurePath(each['file']).name}:{each['line']} in {each['function']}": {
            "a": each["a_ms"],
            "b": each["b_ms"],
        }
        for each in fields["code"]
    }
    yield _pairs("Code that grew (the function's ms in a step)", lines, 1)


def _pairs(title: str, pairs: Json, unit: float) -> Table:
    rows = [
        [
            name,
            *(number(pair[side] and pair[side] / unit) for side in "ab"),
            f"{pair['b'] / pair['a'] - 1:+.1%}" if pair["a"] and pair["b"] else "",
        ]
        for name, pair in pairs.items()
    ]
    return Table(title, ["", "A", "B", "change"], "<>>>", rows)


def _value(value: Any) -> str:
    text = "not recorded" if value is None else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
