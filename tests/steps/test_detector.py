"""The detector alone: events in, steps out. A new loop shape is a new row."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_torch._steps import rulings
from otel_torch._steps.detector import StepDetector
from otel_torch._steps.handlers import HandlerDetector
from tests.steps.words import outline, parse, place

LEARN = "forward backward update"
STEP = f"fetch {LEARN}"
AHEAD = "forward get_batch backward update"
VALIDATE = "fetch:val inference fetch:val inference"
EVALUATED = "eval(fetch inference fetch inference)"
CALLS, INFERENCES, TEST = (" ".join([each] * 20) for each in ("call", "inference", "fetch call"))


def steps(*contents):
    return " ".join(f"step({content})" for content in contents)


SHAPES = {
    "plain": (f"{STEP} {STEP}", steps(STEP, STEP)),
    "no loader": (f"{LEARN} {LEARN} {LEARN}", steps(LEARN, LEARN, LEARN)),
    "two epochs": (f"{STEP} fetch exhausted left_loader fetch:2 {LEARN}", steps(STEP, STEP)),
    "a new iterator for each batch": (
        f"fetch:1 left_loader:1 {LEARN} fetch:2 left_loader:2 {LEARN}",
        steps(STEP, STEP),
    ),
    "accumulation": (f"fetch forward backward {STEP} " * 2, steps(*[f"fetch forward backward {STEP}"] * 2)),
    "two updates for each batch": (f"{STEP} {LEARN} " * 2, steps(STEP, LEARN, STEP, LEARN)),
    "two optimizers": (f"{LEARN}:a update:b " * 3, steps(*[f"{LEARN} update"] * 3)),
    "a GAN": (f"{STEP}:d inference {LEARN}:g " * 2, steps(*[f"{STEP} inference {LEARN}"] * 2)),
    "a GAN whose generator learns every second step": (
        f"{STEP}:d {STEP}:d inference {LEARN}:g {STEP}:d",
        steps(STEP, f"{STEP} inference {LEARN}", STEP),
    ),
    "a closure": ("fetch update fetch update", steps("fetch update", "fetch update")),
    "an update for each parameter group": (f"{STEP}:a/1 update:a/2 " * 2, steps(*[f"{STEP} update"] * 2)),
    "the same with no loader": (f"{LEARN}:a/1 update:a/2 " * 3, steps(*[f"{LEARN} update"] * 3)),
    "groups that take turns to learn": (f"{LEARN}:a/1 {LEARN}:a/2 {LEARN}:a/1", steps(LEARN, LEARN, LEARN)),
    "gradients set by hand": ("bare_update update update", steps("bare_update", "update", "update")),
    "the same for two groups": (
        "bare_update:a/1 update:a/2 update:a/1 update:a/2",
        steps("bare_update update", "update update"),
    ),
    "creating an optimizer's state": (
        f"bare_update:a/1 update:a/2 {STEP}:a/1",
        f"nowhere(bare_update update) step({STEP})",
    ),
    "the next batch fetched before backward": (
        f"get_batch {AHEAD} {AHEAD}",
        steps("fetch forward fetch backward update", "forward fetch backward update"),
    ),
    "an evaluation": (f"{STEP} {VALIDATE} {STEP}", f"step({STEP}) {EVALUATED} step({STEP})"),
    "an evaluation first": (f"{VALIDATE} fetch:val exhausted {STEP}", f"{EVALUATED} step({STEP})"),
    "an evaluation cut short": (
        f"{LEARN} {VALIDATE} left_loader:val {LEARN}",
        f"step({LEARN}) {EVALUATED} step({LEARN})",
    ),
    "an evaluation with no loader": (
        f"{LEARN} inference call inference {LEARN}",
        f"step({LEARN}) eval(inference call inference) step({LEARN})",
    ),
    "nanoGPT": (
        f"get_batch get_batch inference get_batch inference {AHEAD} {AHEAD} "
        f"get_batch inference get_batch inference {AHEAD}",
        f"eval(fetch fetch inference fetch inference) {steps(*['forward fetch backward update'] * 2)} "
        f"{EVALUATED} step(forward fetch backward update)",
    ),
    "nanoGPT with one batch to evaluate": (
        f"get_batch inference {AHEAD} {AHEAD} get_batch inference {AHEAD}",
        f"eval(fetch inference) {steps(*['forward fetch backward update'] * 2)} "
        "eval(fetch inference) step(forward fetch backward update)",
    ),
    "nanoGPT with its fetches unseen": (
        f"inference inference {LEARN} {LEARN} inference inference {LEARN}",
        f"eval(inference inference) {steps(LEARN, LEARN)} eval(inference inference) step({LEARN})",
    ),
    "a teacher": (f"fetch inference {LEARN} " * 2, steps(*[f"fetch inference {LEARN}"] * 2)),
    "a teacher after an evaluation, both fed by a function": (
        f"get_batch inference get_batch inference get_batch inference {LEARN}",
        f"{EVALUATED} step(fetch inference {LEARN})",
    ),
    "a teacher in a loop that fetches ahead": (
        f"get_batch inference {AHEAD} inference {AHEAD}",
        steps("fetch inference forward fetch backward update", "inference forward fetch backward update"),
    ),
    "a rollout with no loader": (f"inference call {LEARN} " * 3, steps(*[f"inference call {LEARN}"] * 3)),
    "a rollout, and an evaluation after the first step": (
        f"inference {LEARN} {VALIDATE}",
        f"step(inference {LEARN}) {EVALUATED}",
    ),
    "a rollout for an actor and a critic": (
        f"inference {LEARN}:actor {LEARN}:critic " * 3,
        steps(*[f"inference {LEARN} {LEARN}"] * 3),
    ),
    "a rollout whose calls have spans round them": (
        f"inference@ours {LEARN} inference {LEARN} inference {LEARN}",
        f"outside(inference) {steps(LEARN, *[f'inference {LEARN}'] * 2)}",
    ),
    "a rollout that fills a loader": (
        f"{CALLS} {STEP} {STEP} fetch exhausted left_loader " * 2,
        steps(*[f"{CALLS} {STEP}", STEP] * 2),
    ),
    "the same in eval mode": (
        f"{INFERENCES} {STEP} fetch exhausted left_loader " * 2,
        " ".join([f"eval({INFERENCES}) step({STEP})"] * 2),
    ),
    "a teacher, and a second loader": (
        f"fetch inference forward fetch:2 {LEARN} " * 2,
        steps(*[f"fetch inference forward fetch {LEARN}"] * 2),
    ),
    "a teacher that rejects a batch": (
        f"fetch inference {LEARN} fetch inference fetch inference {LEARN} fetch inference {LEARN}",
        f"step(fetch inference {LEARN}) eval(fetch inference) {steps(*[f'fetch inference {LEARN}'] * 2)}",
    ),
    "a teacher that rejects the first batch": (
        f"fetch inference fetch inference {LEARN} fetch inference {LEARN}",
        f"{EVALUATED} {steps(LEARN, f'fetch inference {LEARN}')}",
    ),
    "a flush before the first teacher": (
        f"fetch flush inference {LEARN} fetch inference {LEARN}",
        steps(*[f"fetch inference {LEARN}"] * 2),
    ),
    "evaluations that share one iterator": (
        f"{LEARN} {VALIDATE} " * 3,
        " ".join([f"step({LEARN}) {EVALUATED}"] * 3),
    ),
    "a rollout, and two updates on it": (
        f"fetch inference {LEARN} {LEARN} " * 2,
        steps(*[f"fetch inference {LEARN}", LEARN] * 2),
    ),
    "a loader that reads ahead": (
        f"fetch fetch inference {LEARN} fetch exhausted inference {LEARN}",
        steps(f"fetch fetch inference {LEARN}", f"inference {LEARN}"),
    ),
    "a look at one batch": (f"fetch:1 left_loader:1 forward {STEP}", f"outside(fetch forward) step({STEP})"),
    "a few forwards to warm up": (f"call call call {STEP}", f"outside(call call call) step({STEP})"),
    "a break after the update": (f"{STEP} left_loader span", f"step({STEP}) outside(span)"),
    "a break after the fetch": (f"{STEP} fetch left_loader", f"step({STEP}) outside(fetch)"),
    "work after the last update": (
        f"{STEP} fetch forward backward",
        f"step({STEP}) other(fetch forward backward)",
    ),
    "a last test without eval mode": (
        f"{STEP} fetch exhausted left_loader {TEST}",
        f"step({STEP}) other({TEST})",
    ),
    "no optimizer": ("fetch forward backward", "outside(fetch forward backward)"),
    "requests": ("inference@request inference@other", "outside(inference inference)"),
    "requests before training": (f"inference@request {LEARN}", f"outside(inference) step({LEARN})"),
    "requests that leave gradients on": (
        f"call@request call@other {LEARN}",
        f"outside(call call) step({LEARN})",
    ),
    "requests after training": (
        f"{STEP} fetch exhausted inference@request",
        f"step({STEP}) outside(inference)",
    ),
    "a batch job under a span": (
        "fetch@ours inference@ours fetch@ours inference@ours",
        "outside(fetch inference fetch inference)",
    ),
    "a span after the update": (f"{STEP} span {STEP}", steps(f"{STEP} span", STEP)),
    "a pause between epochs": (
        f"{STEP} fetch exhausted pause span fetch:2 {LEARN}",
        f"step({STEP}) next(pause) outside(span) step({STEP})",
    ),
    "a flush between two updates": (
        f"{STEP}:d {LEARN}:g {STEP}:d flush {LEARN}:g",
        steps(*[f"{STEP} {LEARN}"] * 2),
    ),
    "a failure in the first step": ("fetch forward failed", "step(fetch forward)"),
    "a crash after a fetch": (f"{STEP} fetch lost_loader crash", steps(STEP, "fetch")),
    "a crash in a rollout": (f"{STEP} fetch inference failed crash", steps(STEP, "fetch inference")),
    "a crash in an evaluation": (f"{STEP} fetch:val inference crash", f"step({STEP}) eval(fetch inference)"),
    "marked steps": (
        f"fetch mark unmarked {VALIDATE} fetch mark",
        f"marked(fetch mark) outside(unmarked) {EVALUATED} marked(fetch mark)",
    ),
}


@pytest.mark.parametrize(("loop", "expected"), SHAPES.values(), ids=SHAPES)
def test_loop_shapes(loop, expected):
    assert outline(loop) == expected


HANDLERS = {
    "one step of its caller's": (LEARN, f"outside({LEARN})"),
    "updates for others": ("update:a update:a", "outside(update update)"),
    "a loop": (f"{LEARN} {LEARN}", steps(LEARN, LEARN)),
    "a loop with closures": ("fetch update fetch update", steps("fetch update", "fetch update")),
}


@pytest.mark.parametrize(("loop", "expected"), HANDLERS.values(), ids=HANDLERS)
def test_handlers_of_remote_calls(loop, expected):
    assert outline(loop, HandlerDetector()) == expected


@pytest.mark.parametrize(
    ("loop", "guess"),
    [
        ("fetch", rulings.OUTSIDE),
        ("fetch forward", rulings.NEW_STEP),
        (STEP, rulings.OPEN),
        (f"{STEP} forward", rulings.OPEN),
        (f"{LEARN} forward", rulings.NEW_STEP),
        (f"{STEP} fetch", rulings.NEW_STEP),
        (f"{STEP} fetch:val inference fetch:val", rulings.OPEN),
        (f"{STEP} fetch exhausted", rulings.OUTSIDE),
    ],
)
def test_guesses(loop, guess):
    detector = StepDetector()
    place(parse(loop), detector)
    assert detector.guess() == guess


WORDS = """get_batch fetch fetch:val forward inference inference@request inference@ours call backward update
    update:a/1 update:a/2 update:b bare_update left_loader left_loader:val lost_loader failed span pause
    number flush crash end mark unmarked training""".split()
PHRASES = ["fetch exhausted", STEP, LEARN, AHEAD, VALIDATE, CALLS, INFERENCES]
logs = st.lists(st.sampled_from(WORDS + PHRASES), max_size=30).map(
    lambda words: parse(" ".join([*words, "end"]))
)
detectors = st.sampled_from([StepDetector, HandlerDetector])


@settings(max_examples=500)
@given(logs, detectors)
def test_every_event_lands_in_exactly_one_place(log, kind):
    """`place` also holds the rulings to the log's order, and to one open trace at a time."""
    assert len(place(log, kind())) == len(log)


@settings(max_examples=300)
@given(logs)
def test_every_update_is_in_a_step_and_no_step_repeats_one(log):
    seen = set()
    for event, where in zip(log, place(log), strict=True):
        if event.kind == "update" and where != rulings.NOWHERE:
            assert where[0] == rulings.NEW_STEP
            assert (where, event.subject) not in seen
            seen.add((where, event.subject))


@settings(max_examples=300)
@given(logs, detectors)
def test_asking_changes_nothing(log, kind):
    def ask(detector):
        return detector.guess(), detector.is_sure_of_guess, detector.is_mid_training

    assert place(log, kind(), after_each=ask) == place(log, kind())


def test_the_detector_needs_no_torch():
    script = "import sys, otel_torch._steps.detector; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
