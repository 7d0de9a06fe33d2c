"""Outages: what goes to the spool, and how it comes back."""

import shlex
import time

import pytest

from tests.export.batches import counts, disk_usage, source, step, steps, within
from tests.support.otlp_server import HANG, Answer
from tests.support.processes import wait_until


def wait_for(delivery, **expected):
    wait_until(lambda: counts(delivery.stats(), "otlp") == expected)


@pytest.mark.parametrize("outage", ["down", "hung", "busy"])
def test_an_outage_is_spooled_privately_and_sent_when_it_ends(deliver, server, outage, tmp_path, caplog):
    server.default = HANG if outage == "hung" else Answer(503)
    if outage == "down":
        server.stop()
    delivery = deliver(**server.settings)
    delivery.submit(steps(10))
    delivery.submit([step(10, precious=True)])
    wait_for(delivery, spooled=55)
    assert not delivery.flush(within(0.05))
    folder = tmp_path / "traces" / "run" / "spool"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}

    server.recover()
    if outage == "down":
        server.start()
    wait_for(delivery, delivered=55)
    assert delivery.shutdown(within())
    assert len(server.spans()) == 55
    assert len(caplog.messages) == 2
    assert list(tmp_path.iterdir()) == []


def test_shutdown_spools_the_rest_within_its_deadline_and_says_how_to_send_it(
    deliver, server, tmp_path, caplog
):
    server.default = HANG
    delivery = deliver(**server.settings)
    delivery.submit(steps(100))
    started = time.monotonic()
    assert not delivery.shutdown(within(1))
    assert time.monotonic() - started < 5  # the request's own timeout is 10 s
    assert counts(delivery.stats(), "otlp") == {"spooled": 500}
    assert not delivery.shutdown(within())
    (line,) = caplog.messages
    command = shlex.split(line.partition("to send them: ")[2])
    assert command[:4] == ["otel-torch", "send", str(tmp_path / "traces/run/spool"), "--endpoint"]


def test_shutdown_does_not_wait_for_a_backend_that_is_down(deliver, server):
    server.stop()
    delivery = deliver(**server.settings)
    delivery.submit(steps(1))
    assert not delivery.shutdown(float("inf"))
    assert counts(delivery.stats(), "otlp") == {"spooled": 5}


def test_shutdown_rides_out_a_short_outage(deliver, server):
    server.script = [Answer(503)] * 3
    delivery = deliver(**server.settings)
    delivery.submit(steps(1))
    assert delivery.shutdown(within())


def test_the_next_attempt_sends_what_its_rank_left_without_counting_it(deliver, http_server, tmp_path):
    http_server.stop()
    ranks = [source(rank=rank, world_size=2) for rank in range(2)]
    for origin in ranks:
        earlier = deliver(**http_server.settings)
        earlier.submit(steps(2, origin=origin))
        earlier.shutdown(within())
    http_server.start()
    delivery = deliver(**http_server.settings)
    delivery.submit([step(2, origin=ranks[1])])
    assert delivery.shutdown(within())
    assert counts(delivery.stats(), "otlp") == {"delivered": 5}
    assert [span["torch.rank"] for span in http_server.spans()] == [1] * 15
    assert [path.name[:5] for path in tmp_path.rglob("*.spool*")] == ["rank0"]


def test_a_full_spool_drops_the_oldest_ordinary_steps(deliver, http_server, tmp_path):
    http_server.stop()
    delivery = deliver(**http_server.settings, max_disk="1MB")
    for first in range(0, 600, 100):
        delivery.submit([step(n, noise=1000, precious=n == 5) for n in range(first, first + 100)])
    wait_until(lambda: "waiting" not in counts(delivery.stats(), "otlp"))
    assert disk_usage(tmp_path) <= 1_000_000
    http_server.start()
    assert not delivery.flush(within())
    spans = http_server.spans()
    assert counts(delivery.stats(), "otlp") == {"delivered": len(spans), "max_disk": 3000 - len(spans)}
    assert {5, *range(520, 600)} <= {span["torch.step"] for span in spans}
    assert 300 not in {span["torch.step"] for span in spans}
    assert set(spans.trees()) == {"step(forward, forward, forward, forward)"}


def test_without_a_spool_an_outage_is_borne_in_memory_until_exit(deliver, http_server, tmp_path, caplog):
    (tmp_path / "traces").touch()
    http_server.stop()
    delivery = deliver(**http_server.settings)
    delivery.submit(steps(1000, noise=1000))
    wait_until(lambda: "cannot spool" in caplog.text)
    http_server.start()
    assert delivery.flush(within())

    http_server.stop()
    delivery.submit(steps(2))
    assert not delivery.shutdown(within())
    assert counts(delivery.stats(), "otlp") == {"delivered": 5000, "disk_error": 10}


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content[:40] + bytes(5000)])
def test_a_damaged_spool_file_is_counted_and_delivery_goes_on(deliver, http_server, tmp_path, damage):
    http_server.default = HANG
    delivery = deliver(**http_server.settings)
    delivery.submit([step(0, precious=True)])
    wait_until(lambda: http_server.requests)
    delivery.submit([step(1)])
    wait_for(delivery, spooled=10)
    (path,) = [path for path in tmp_path.rglob("*.spooling") if "kept" not in path.name]
    path.write_bytes(damage(path.read_bytes()))
    http_server.recover()
    delivery.submit([step(2)])
    wait_for(delivery, delivered=10, disk_error=5)
