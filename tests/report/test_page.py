"""The HTML page, in Chromium."""

import pytest

from tests.report.by_hand import Trace
from tests.report.synthetic import Delay, Job

pytestmark = pytest.mark.backend

GUTTER = 76
# How far red outweighs blue at a point of a canvas.
HEAT = """([id, x, y]) => {
    const [red, , blue] = document.getElementById(id).getContext("2d").getImageData(x, y, 1, 1).data;
    return red - blue;
}"""


@pytest.fixture
def shown(command, page, tmp_path):
    def show(source, *flags):
        assert command(source, "--html", tmp_path / "page.html", *flags).code == 0
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield show
    assert (page.problems, page.outside) == ([], [])


def cell(page, step, steps, rank, ranks):
    box = page.locator("#heat").bounding_box()
    x = GUTTER + (step + 0.5) / steps * (box["width"] - GUTTER)
    return {"x": x, "y": (rank + 0.5) / ranks * (box["height"] - 20)}


def test_hot_cell_opens_its_step_and_links_to_its_trace(shown, report, tmp_path):
    source = Job(ranks=4, delays=[Delay("data", 200, [2], [5, 15, 25])]).write(tmp_path / "traces")
    page = shown(source, "--trace-url", "http://localhost:16686")
    result = report(source)
    assert page.inner_text("h1") == result["verdict"]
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


def test_names_and_attributes_stay_text(shown, tmp_path):
    name, trace = "</script><img src=x onerror=alert(1)><!-- {data} $& \ud800", Trace(ranks=2)
    for step in range(10):
        for rank in (0, 1):
            trace.add("rank", "rank", step * 100, step * 100 + 100, rank=rank, step=step)
        trace.add("user", name, step * 100, step * 100 + 50, {name: name}, step=step, error=name)
    page = shown(trace.write(tmp_path))
    page.click("#timeline", position={"x": 200, "y": 25})
    for place in ("h1", "#legend", "#tables", "#notes", "#tip", "#span"):
        assert name[:-1] in page.text_content(place)
    assert page.locator("img").count() == 0


def test_hang_before_the_first_step_shows_its_stack(shown, tmp_path):
    page = shown(Job(hang=(1, 0, "data")).write(tmp_path / "traces"))
    assert 'File "/job/train.py", line 12, in stuck' in page.inner_text("#findings pre")
    assert page.is_hidden("#charts")
