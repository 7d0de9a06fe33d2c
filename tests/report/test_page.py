"""The HTML page, in Chromium.

To renew the picture in the docs, run this with SCREENSHOT=docs/images/report.png.
"""

import os

import pytest

from tests.report.by_hand import Trace
from tests.report.nccl_job import NcclJob
from tests.report.synthetic import Delay, Job

pytestmark = pytest.mark.backend

GUTTER = 76
# How far red outweighs blue at a point of a canvas.
HEAT = """([id, x, y]) => {
    const [red, , blue] = document.getElementById(id).getContext("2d").getImageData(x, y, 1, 1).data;
    return red - blue;
}"""
MARKUP = "</script><img src=x onerror=alert(1)><!-- {data} $& \ud800"
LOADING = "{0} data\n {0} main:41 train.py\n  {0} __getitem__:57 dataset.py\n   4 read:73\n"
COMPUTING = (
    "30 forward\n 30 main:43 train.py\n  30 forward:112 model.py\n   18 attention:64\n   12 mlp:81\n"
    "56 backward\n 56 main:44 train.py\n8 optimizer\n 8 main:45"
)


@pytest.fixture
def shown(command, page, tmp_path):
    """Opens the page on a source. No error may reach the console, and a narrow window must fit the page."""
    page.on("console", lambda said: said.type == "error" and page.problems.append(said.text))

    def show(source, *flags):
        assert command(source, "--html", tmp_path / "page.html", *flags).code == 0
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield show
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("new Promise(requestAnimationFrame)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert (page.problems, page.outside) == ([], [])
    assert (tmp_path / "page.html").stat().st_size < 10_000_000


def headings(page):
    return page.locator("h2:visible").all_text_contents()


def figures(page):
    names, values = (page.locator(f"#figures {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return {name: value.splitlines()[0] for name, value in zip(names, values, strict=True)}


def open_timeline(link, title):
    """Clicks once. The timeline must then be in the window."""
    page = link.page
    link.click()
    page.wait_for_selector(f"#step-title:has-text('{title}')")
    assert 0 <= page.locator("#timeline").bounding_box()["y"] < page.viewport_size["height"] - 17


def span_at(page, x, y):
    page.hover("#timeline", position={"x": x, "y": y})
    return page.inner_text("#tip")


def crashed(directory, message, file):
    """Rank 1 raises in the forward of step 9, and rank 0 then loses its peer."""
    trace = Trace(ranks=2)
    for rank in (0, 1):
        for step in range(9):
            trace.add("rank", "rank", step * 100, step * 100 + 100, rank=rank, step=step)
        trace.add("phase", "forward", 900, 950, rank=rank, step=9, error=message if rank else None)
        kind, text = ("ValueError", message) if rank else ("RuntimeError", "[gloo] Connection closed by peer")
        values = {
            "torch.process.outcome": "exception",
            "torch.process.phase": "forward",
            "exception.type": kind,
            "exception.message": text,
            "code.stacktrace": f'  File "/job/run.py", line 4, in main\n  File "{file}", line 7, in embed\n',
        }
        error = f"{kind}: {text}"
        trace.add(
            "process", "process", 900, 990 - rank, values, rank=rank, step=9, error=error, trace=rank + 1
        )
    return trace.write(directory)


def cell(page, step, steps, rank, ranks):
    box = page.locator("#heat").bounding_box()
    x = GUTTER + (step + 0.5) / steps * (box["width"] - GUTTER)
    return {"x": x, "y": (rank + 0.5) / ranks * (box["height"] - 20)}


def test_healthy_run_shows_its_state_and_where_the_time_went(shown, report, tmp_path):
    work = {"torch.samples": 8, "torch.tokens": 4096}
    source = Job(finishes=True, values=lambda rank, step: work).write(tmp_path / "traces")
    page, result = shown(source), report(source)
    assert page.inner_text("h1").startswith("Finished. No rank is slow or stuck")
    assert headings(page) == ["Where the time went", "Detail"]
    assert figures(page)["Goodput"] == f"{result['goodput']:.0%}"
    assert figures(page)["Tokens"] == f"{result['throughput']['tokens_per_s']:,.0f}"
    assert "MFU" not in figures(page)


def test_slow_run_goes_from_its_time_to_its_line_and_then_to_its_step(shown, report, tmp_path):
    def values(rank, step):
        loading = LOADING.format(34) + "   30 decode:88\n" if rank == 5 else LOADING.format(4)
        return {"torch.samples": 8, "torch.tokens": 4096, "torch.stacks": loading + COMPUTING}

    delays = [Delay("data", 30, [5])]
    pauses = [Delay("checkpoint", 400, range(8), [39, 79])]
    job = Job(8, 100, delays=delays, pauses=pauses, values=values, finishes=True, run_id="pretrain-7")
    page, result = shown(job.write(tmp_path / "traces")), report(tmp_path / "traces")
    if path := os.environ.get("SCREENSHOT"):
        bottom = page.locator("#step").bounding_box()["y"]
        page.screenshot(path=path, full_page=True, clip={"x": 0, "y": 0, "width": 1280, "height": bottom - 2})

    assert headings(page) == ["Where the time went", "Findings", "Detail"]
    assert page.locator("#causes b").all_inner_texts()[:2] == ["training", "checkpoints"]
    training, checkpoints, *_ = (box.bounding_box()["width"] for box in page.locator("#wall-time div").all())
    times = result["wall_time_ms"]
    assert checkpoints / training == pytest.approx(times["checkpoint"] / times["training"], rel=0.02)
    assert page.inner_text("#findings .straggler .likeliest") == "dataset.py:88 in decode"

    open_timeline(page.locator("#findings .pause a.timeline", has_text="step 79"), "Step 79 ")
    page.go_back()
    assert page.url.endswith("page.html")


def test_advice_stands_by_itself(shown, report, tmp_path):
    source = Job(data_ms=150, delays=[Delay("forward", 9000, [1], [20])]).write(tmp_path / "traces")
    page, (advised,) = shown(source), [each for each in report(source)["findings"] if each["advice"]]
    card = page.locator(f"#findings .{advised['kind']}")
    assert card.locator("dt:text('Try') + dd").inner_text() == advised["advice"]
    assert f"{card.locator('p').inner_text()} {advised['advice']}" == advised["message"]


def test_crash_shows_its_stack_and_the_step_it_died_in(shown, tmp_path):
    page = shown(crashed(tmp_path, "index out of range", "/job/model.py"))
    assert page.inner_text("h1").startswith("Failed. Rank 1 raised an exception in step 9")
    assert page.inner_text("#findings mark").strip() == 'File "/job/model.py", line 7, in embed'
    page.click("#previous")
    page.wait_for_selector("#step-title:has-text('Step 8 ')")
    open_timeline(page.locator("#findings a.timeline"), "Step 9, where it stopped")
    page.click("#timeline", position={"x": 300, "y": 32})
    assert page.inner_text("#span").split()[:5] == ["phase", "forward", "on", "rank", "1"]
    assert "index out of range" in page.inner_text("#span")


def test_hang_among_1024_ranks_shows_two_stacks_and_opens_at_the_culprit(shown, tmp_path):
    page = shown(Job(ranks=1024, steps=3, hang=(700, 2, "data")).write(tmp_path / "traces"))
    assert page.inner_text("h1").startswith("Stuck. Rank 700 is stuck in data")
    stacks = page.locator("#findings .hang summary").all_inner_texts()
    assert stacks == ["Stack of rank 700", "Stack of ranks 0-699 and 701-1023"]
    open_timeline(page.locator("#findings .hang a.timeline"), "Step 2, where it stopped")
    assert span_at(page, 600, 8).startswith("stall: 360 s\nrank 700")


def test_dumps_alone_show_who_waits_for_whom(shown, tmp_path):
    page = shown(NcclJob(faults={5: ("host", 20)}).write(tmp_path / "dumps"))
    assert page.inner_text("h1").startswith("Stuck. Rank 5 is stuck on the host")
    assert headings(page) == ["Findings"]
    assert any(" for rank 5 in " in line for line in page.locator(".facts dd").all_inner_texts())
    assert "/job/train.py" in page.inner_text("#findings mark")
    assert page.locator("a.timeline").count() == 0


def test_inference_shows_requests_and_no_goodput(shown, tmp_path):
    trace = Trace()
    for request in range(10):
        values = {"gen_ai.usage.output_tokens": 10, "gen_ai.response.time_to_first_chunk": 0.005}
        trace.add("generation", "generate", request * 100, request * 100 + 100, values, trace=request + 1)
    page = shown(trace.write(tmp_path))
    assert figures(page) == {
        "Wall time": "1.0 s",
        "Latency": "100 ms",
        "First token": "5.0 ms",
        "Requests": "10.00",
        "Tokens": "100",
    }
    assert page.locator("h3:visible").first.inner_text() == "Requests"


def test_hot_cell_opens_its_step_and_links_to_its_trace(shown, report, tmp_path):
    source = Job(ranks=4, delays=[Delay("data", 200, [2], [5, 15, 25])]).write(tmp_path / "traces")
    page = shown(source, "--trace-url", "http://localhost:16686")
    result = report(source)
    assert page.inner_text("h1") == f"State unknown. {result['verdict']}"
    hot, cold = cell(page, 15, 30, 2, 4), cell(page, 15, 30, 1, 4)
    assert page.evaluate(HEAT, ["heat", *hot.values()]) > 100 > page.evaluate(HEAT, ["heat", *cold.values()])

    page.click("#heat", position=cold)
    page.wait_for_selector("#step-title:has-text('Step 15 ')")
    assert "step 15, rank 1" in page.inner_text("#tip")
    (trace_id,) = [step["trace_id"] for step in result["slowest_steps"] if step["step"] == 15]
    assert page.get_attribute("#step-trace a", "href") == f"http://localhost:16686/trace/{trace_id}"

    page.select_option("#order", "busiest first")
    page.click("#timeline", position={"x": 300, "y": 25})
    assert page.inner_text("#span").split()[:5] == ["phase", "data", "on", "rank", "2"]
    page.click("#next")
    page.wait_for_selector("#step-title:has-text('Step 16 ')")


def test_phases_over_time_can_be_zoomed(shown, tmp_path):
    page = shown(Job(steps=1000, delays=[Delay("data", 50, [1])]).write(tmp_path / "traces"))
    box = page.locator("#phases").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 60, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 1, box["y"] + 50)
    page.mouse.up()
    page.hover("#phases", position={"x": GUTTER + 2, "y": 50})
    step, data, *_ = page.inner_text("#tip").splitlines()
    assert int(step.split()[1]) > 900
    assert data.startswith("data: 5")
    page.click("#all-steps")
    assert page.is_hidden("#all-steps")


def test_one_slow_rank_among_1024_can_be_seen_and_opened(shown, tmp_path):
    page = shown(Job(ranks=1024, steps=10, delays=[Delay("forward", 60, [700])]).write(tmp_path / "traces"))
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    assert page.evaluate("document.documentElement.scrollHeight") < 3000
    hot = cell(page, 6, 10, 700, 1024)
    assert page.evaluate(HEAT, ["heat", *hot.values()]) > 100
    page.click("#heat", position=hot)
    page.wait_for_selector("#step-title:has-text('Step 6 ')")
    page.hover("#timeline", position={"x": 300, "y": 25})
    assert "rank 700" in page.inner_text("#tip")
    page.select_option("#order", "in order")
    page.evaluate("document.getElementById('scroller').scrollTop = 1e9")
    page.hover("#timeline", position={"x": 300, "y": 430 - 7 - 2 * 17 - 8})
    assert "rank 1023" in page.inner_text("#tip")


def test_long_run_keeps_its_cited_steps_and_says_what_it_lacks(shown, tmp_path, monkeypatch):
    monkeypatch.setattr("otel_torch._report.render.page_steps._MOST_STEPS", 40)
    monkeypatch.setattr("otel_torch._report.render.page_steps._MOST_SPANS", 100)
    page = shown(Job(steps=200, delays=[Delay("data", 900, [1], [123])]).write(tmp_path / "traces"))
    assert "of 200 steps" in page.inner_text("#notes")
    assert page.inner_text("#step-title").startswith("Step 123 ")
    assert page.is_hidden("#no-spans")
    page.click("#next")
    page.wait_for_selector("#no-spans:has-text('Report again with --steps')")


def test_names_and_attributes_stay_text(shown, tmp_path):
    name, trace = MARKUP, Trace(ranks=2)
    for step in range(10):
        for rank in (0, 1):
            trace.add("rank", "rank", step * 100, step * 100 + 100, rank=rank, step=step)
        trace.add("user", name, step * 100, step * 100 + 50, {name: name}, step=step, error=name)
    page = shown(trace.write(tmp_path))
    page.click("#timeline", position={"x": 200, "y": 25})
    for place in ("h1", "#legend", "#tables", "#notes", "#tip", "#span"):
        assert name[:-1] in page.text_content(place)
    assert page.locator("img").count() == 0


def test_errors_and_file_names_stay_text(shown, tmp_path):
    page = shown(crashed(tmp_path, MARKUP, f"/job/{MARKUP}.py"))
    page.click("#timeline", position={"x": 300, "y": 32})
    for place in ("h1", ".likeliest", ".stack", "#span"):
        assert MARKUP[:-1] in page.text_content(place)
    assert page.locator("img").count() == 0


def test_run_id_stays_text(shown, tmp_path):
    run_id = "<img src=x onerror=alert(1)>{data}&amp;"
    page = shown(Job(run_id=run_id).write(tmp_path / "traces"))
    assert page.inner_text("#run") == run_id
    assert run_id in page.title()


def test_hang_before_the_first_step_shows_its_stack(shown, tmp_path):
    page = shown(Job(hang=(1, 0, "data")).write(tmp_path / "traces"))
    assert 'File "/job/train.py", line 12, in stuck' in page.inner_text("#findings pre")
    assert page.is_hidden("#charts")


def test_a_flame_graph_sets_the_suspect_against_its_peers(shown, tmp_path):
    stacks = ["20 data\n 20 read:3 /job/data.py", "120 data\n 20 read:3 /job/data.py\n 100 <img src=x>:88"]
    job = Job(delays=[Delay("data", 100, [1])], values=lambda rank, _: {"torch.stacks": stacks[rank]})
    page = shown(job.write(tmp_path / "traces"))
    assert page.locator(".flames figcaption").all_inner_texts() == ["Rank 1", "The other ranks"]
    blamed = page.locator(".flames .blamed")
    assert blamed.inner_text() == "<img src=x> data.py:88"
    widths = [box.bounding_box()["width"] for box in page.get_by_text("read data.py:3").all()]
    assert widths == [pytest.approx(blamed.bounding_box()["width"] / 5, rel=0.02)] * 2
