"""The demo in Jaeger's own UI.

To renew the picture in the docs, run this with SCREENSHOT=docs/images/jaeger.png.
"""

import os

import pytest

from tests.backends import programs

pytestmark = pytest.mark.backend


def test_a_step_of_the_demo_shows_both_ranks_in_their_own_colours(jobs, jaeger, page):
    programs.required(programs.JAEGER_UI)
    # This release's UI takes the resource's `ip` for its host, where later ones take `host.name`.
    one_host = {"OTEL_RESOURCE_ATTRIBUTES": "ip=127.0.0.1"}
    jobs.command("otel-torch", "demo", "--endpoint", jaeger.http_endpoint, env=one_host)
    least_disturbed = min(jaeger.spans().of_kind("step"), key=lambda step: sum(r.ms for r in step.children))

    page.set_viewport_size({"width": 1200, "height": 750})
    page.goto(f"{jaeger.query_url}/trace/{least_disturbed.trace_id}")
    page.wait_for_selector(".span-row")

    rows = page.locator(".span-row .endpoint-name").all_inner_texts()
    assert rows[0] == "step"
    assert sorted(row for row in rows if row.startswith("rank")) == ["rank 0", "rank 1"]
    for name in ("data", "forward", "loss", "backward", "optimizer"):
        assert rows.count(name) == 2
    assert rows.count("all_reduce") >= 2
    colours = page.eval_on_selector_all(".SpanBar--bar", "bars => bars.map(bar => bar.style.background)")
    assert len(set(colours)) == 2
    if path := os.environ.get("SCREENSHOT"):
        # These icons need a font from an outside host.
        page.screenshot(path=path, style=".anticon { visibility: hidden }")

    page.locator(".span-row .span-name", has_text="rank 1").click()
    details = page.locator(".detail-info-wrapper").inner_text()
    assert "torch.step" in details
    assert "Warnings" not in details
    assert page.problems == []
