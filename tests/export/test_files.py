import gzip
import json
import re
import shutil

import pytest

from tests.export.batches import counts, disk_usage, source, step, steps, within
from tests.support.traces import from_otlp_json, read_directory


def write(delivery, batches, at_a_time=20):
    for index in range(0, len(batches), at_a_time):
        delivery.submit(batches[index : index + at_a_time])
        assert delivery.flush(within())


def step_numbers(spans):
    return sorted(span["torch.step"] for span in spans.named("step"))


def test_a_short_run_is_one_plain_file_named_by_its_steps(deliver, tmp_path):
    delivery = deliver(directory=tmp_path)
    write(delivery, steps(3, first=7))
    (path,) = (tmp_path / "run").iterdir()
    assert re.fullmatch(r"rank0-[0-9a-f]{8}-0001\.jsonl", path.name)
    assert delivery.shutdown(within())
    assert list((tmp_path / "run").iterdir()) == [path.with_suffix(".steps-7-9.jsonl")]
    assert step_numbers(read_directory(tmp_path)) == [7, 8, 9]


def test_rotated_files_are_gzipped_and_their_names_tell_their_steps(deliver, tmp_path):
    delivery = deliver(directory=tmp_path, max_disk="1MB")
    write(delivery, steps(300))
    assert step_numbers(read_directory(tmp_path)) == list(range(300))
    rotated = list(tmp_path.rglob("*.gz"))
    assert len(rotated) > 3
    for path in rotated:
        held = step_numbers(from_otlp_json(map(json.loads, gzip.decompress(path.read_bytes()).splitlines())))
        assert path.name.endswith(f".steps-{held[0]}-{held[-1]}.jsonl.gz")


def test_lines_stay_modest_however_large_a_step_is(deliver, tmp_path):
    write(deliver(directory=tmp_path), [step(0, spans=10_000)])
    (path,) = tmp_path.rglob("*.jsonl")
    assert max(map(len, path.read_bytes().splitlines())) < 1_000_000
    assert len(read_directory(tmp_path)) == 10_000


def test_the_oldest_ordinary_steps_make_room_and_precious_ones_stay(deliver, tmp_path, caplog):
    theirs = [tmp_path / "run" / "notes.jsonl", tmp_path / "earlier" / "rank0-00000000-0001.jsonl"]
    for path in theirs:
        path.parent.mkdir()
        path.touch()
    delivery = deliver(directory=tmp_path, max_disk="200KB")
    for number in range(300):
        write(delivery, [step(number, precious=number in (0, 50), noise=200)])
        assert disk_usage(tmp_path) <= 200_000
    spans = read_directory(tmp_path)
    first, second, *ordinary = step_numbers(spans)
    assert (first, second) == (0, 50)
    assert ordinary == list(range(ordinary[0], 300))
    assert 100 < ordinary[0] < 250
    assert set(spans.trees()) == {"step(forward, forward, forward, forward)"}
    assert all(path.exists() for path in theirs)
    assert len([message for message in caplog.messages if "max_disk" in message]) == 1


def test_ranks_workers_and_restarts_share_the_bound(deliver, tmp_path):
    for world_size in (4, 2):
        ranks = [source(rank=rank, world_size=world_size) for rank in (*range(world_size), 0, 0)]
        writers = [(deliver(directory=tmp_path, max_disk="400KB"), origin) for origin in ranks]
        for number in range(0, 120, 2):
            for delivery, origin in writers:
                write(delivery, steps(2, first=number, origin=origin, noise=200))
            assert disk_usage(tmp_path) <= 400_000
        assert all(delivery.shutdown(within()) for delivery, _ in writers)
    assert disk_usage(tmp_path) > 200_000


def test_a_rank_learnt_late_starts_a_file_of_its_own(deliver, tmp_path):
    write(deliver(directory=tmp_path), [step(0), step(1, origin=source("named", rank=3, world_size=4))])
    assert sorted(f"{path.parent.name}/{path.name[:5]}" for path in tmp_path.rglob("*.jsonl")) == [
        "named/rank3",
        "run/rank0",
    ]


def test_no_run_name_leads_outside_the_directory_or_into_another_run(deliver, tmp_path):
    names = ["..", ".", "../out", "/out", "a/b", "a_b", "a\\b", "a\0b", "-rf", "é" * 300, "名", "前"]
    write(deliver(directory=tmp_path / "in"), [step(0, origin=source(name)) for name in names])
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert len(list(tmp_path.glob("in/*/*.jsonl"))) == len(list(tmp_path.glob("in/*"))) == len(names)


def test_writing_goes_on_after_the_folder_is_removed(deliver, tmp_path):
    delivery = deliver(directory=tmp_path)
    write(delivery, [step(0)])
    shutil.rmtree(tmp_path / "run")
    write(delivery, [step(1)])
    assert step_numbers(read_directory(tmp_path)) == [1]


def test_a_directory_that_cannot_be_written_is_counted_and_tried_again(deliver, tmp_path, caplog):
    (tmp_path / "blocked").touch()
    delivery = deliver(directory=tmp_path / "blocked")
    for number in range(2):
        delivery.submit([step(number)])
        assert not delivery.flush(within())
    (tmp_path / "blocked").unlink()
    delivery.submit([step(2)])
    delivery.flush(within())
    assert counts(delivery.stats(), "files") == {"delivered": 5, "disk_error": 10}
    (warning,) = caplog.messages
    assert "blocked" in warning


@pytest.mark.parametrize("max_disk", [1, 1000])
def test_a_bound_too_small_for_one_step_is_kept(deliver, tmp_path, max_disk):
    delivery = deliver(directory=tmp_path, max_disk=max_disk)
    delivery.submit(steps(2))
    assert not delivery.shutdown(within())
    assert counts(delivery.stats(), "files") == {"max_disk": 10}
    assert disk_usage(tmp_path) == 0
