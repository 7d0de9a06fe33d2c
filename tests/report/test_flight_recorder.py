"""Reports on Flight Recorder dumps of modelled NCCL jobs. `test_real_hangs.py` has real ones, from gloo."""

import gzip
import os
import pickle
import random

import pytest

from otel_torch._report.readers.flight_recorder import files
from tests.report.by_hand import Trace
from tests.report.checks import found, note
from tests.report.nccl_job import NcclJob, random_job
from tests.report.synthetic import Job


def blamed(report):
    return [
        (each["details"].get("divergence", each["details"]["how"]), each["ranks"])
        for each in report["findings"]
    ]


def stuck_job():
    return NcclJob(faults={5: ("host", 40)})


@pytest.mark.parametrize("culprits", [1, 2])
@pytest.mark.parametrize(("fault", "how"), [("host", "stuck"), ("dead", "absent"), ("gpu error", "device")])
@pytest.mark.parametrize("seed", range(4))
def test_exactly_the_faulty_ranks_are_named(report, tmp_path, seed, fault, how, culprits):
    job = random_job(random.Random(seed), fault, culprits)
    result = report(job.write(tmp_path))
    assert (result["state"], blamed(result)) == ("stuck", [(how, sorted(job.faults))])


@pytest.mark.parametrize(
    ("fault", "how"),
    [
        ("gpu hang", "device"),
        ("skip", "skipped_collective"),
        ("extra", "other_branch"),
        ("size", "different_sizes"),
    ],
)
def test_one_rank_of_a_pair_goes_wrong(report, tmp_path, fault, how):
    job = NcclJob(timing=True)
    at = next(at for at, call in enumerate(job.program(2)) if at > 40 and call.line == 11)
    job.faults = {2: (fault, at)}
    assert blamed(report(job.write(tmp_path))) == [(how, [2])]


def test_hung_kernel_without_timing_names_its_group(report, tmp_path):
    job = NcclJob(faults={2: ("gpu hang", 23)})
    assert blamed(report(job.write(tmp_path))) == [("all_entered", [2, 3])]


@pytest.mark.parametrize(
    "pattern", ["rank_{}.json", "_dump_{}", "job7/node/trace-{}.pkl", "rank{}/dump.json"]
)
def test_dumps_under_any_name(report, tmp_path, pattern):
    assert blamed(report(stuck_job().write(tmp_path, pattern))) == [("stuck", [5])]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(report, tmp_path, encoding):
    for path in stuck_job().write(tmp_path, "rank_{}.json").iterdir():
        path.write_text(path.read_text(), encoding)
    assert blamed(report(tmp_path)) == [("stuck", [5])]


def test_gzipped_dumps(report, tmp_path):
    for path in list(stuck_job().write(tmp_path).iterdir()):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert blamed(report(tmp_path)) == [("stuck", [5])]


@pytest.mark.parametrize("only_active", [False, True])
def test_dumps_of_a_healthy_job_show_no_hang_and_are_no_all_clear(report, tmp_path, only_active):
    result = report(NcclJob(experts=True, batches=True, only_active=only_active).write(tmp_path))
    assert (result["state"], result["findings"], result["ranks"]) == ("unknown", [], list(range(8)))
    assert "dumps show no hang" in result["verdict"]


def test_dump_left_from_an_earlier_moment_is_left_out(report, tmp_path):
    job = NcclJob(faults={5: ("dead", 60)})
    old = NcclJob(faults={5: ("host", 3)}).write(tmp_path / "old") / "nccl_trace_rank_5"
    old.rename(job.write(tmp_path / "dumps") / old.name)
    result = report(tmp_path / "dumps")
    assert blamed(result) == [("absent", [5])]
    assert "rank 5" in note(result, "earlier moment")


def test_newest_set_of_dumps_is_read(report, tmp_path):
    NcclJob(faults={2: ("host", 10)}).write(tmp_path / "b")
    stuck_job().write(tmp_path / "a")
    result = report(tmp_path)
    assert blamed(result) == [("stuck", [5])]
    assert note(result, "1 older set")


def test_dumps_of_another_run_do_not_join_the_traces(report, tmp_path):
    Job(start_s=5000).write(stuck_job().write(tmp_path))
    result = report(tmp_path)
    assert found(result) == []
    assert note(result, "not from this run's time")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickle_that_names_a_class_is_refused_and_not_run(command, tmp_path):
    (tmp_path / "rank_0").write_bytes(pickle.dumps({"entries": [MakesAFolder(tmp_path / "made")]}))
    outcome = command(tmp_path)
    assert outcome.code != 0
    assert "rank_0: refused: the pickle names posix.mkdir" in outcome.stderr
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:2000], "damaged or cut short"),
        (lambda content: pickle.dumps({"entries": [{}]}), "'process_group' is missing"),
        (lambda content: pickle.dumps([1]), "not a Flight Recorder dump"),
        (lambda content: content + bytes(2**20), "the limit for one dump"),
    ],
)
def test_bad_dump_is_told_of_and_the_rest_are_read(command, tmp_path, monkeypatch, damage, words):
    monkeypatch.setattr(files, "MAX_DUMP_BYTES", 2**20)
    path = stuck_job().write(tmp_path) / "nccl_trace_rank_5"
    path.write_bytes(damage(path.read_bytes()))
    outcome = command(tmp_path)
    assert f"{path}: " in outcome.stderr
    assert words in outcome.stderr
    assert outcome.stdout.startswith("Stuck. Rank 5 left no")


def test_checkpoint_beside_the_traces_is_not_taken_for_a_dump(report, tmp_path):
    Job().write(tmp_path)
    (tmp_path / "model_3.pkl").write_bytes(pickle.dumps(random.Random()))
    assert found(report(tmp_path)) == []


def test_gpu_that_never_begins_a_receive(report, tmp_path):
    job = NcclJob(tensor=1, data=4, timing=True, faults={4: ("gpu error", 17)})
    assert blamed(report(job.write(tmp_path))) == [("device", [4])]


def test_stall_beside_timed_dumps_does_not_blame_a_gpu_that_only_waits(report, tmp_path):
    job = NcclJob(tensor=1, pipeline=1, data=3, timing=True, faults={2: ("gpu hang", 3)}).write(tmp_path)
    trace = Trace(ranks=3)
    for rank in range(3):
        trace.add("phase", "forward", 0, 1, {"torch.device.stream": 7}, rank=rank, step=0)
        values = {"torch.stall.calls": '[{"op":"reduce_scatter","group":"1","sequence":2}]'}
        # CUDA did not answer rank 1, so its dump knows more.
        values = values if rank != 1 else {"torch.stall.calls": '[{"op":"all_gather","unsure":true}]'}
        values["torch.stall.groups"] = '{"1":{"launched":2,"ranks":"0-2"}}'
        trace.add("stall", "stall", 1, 5000, values, rank=rank, step=0)
    trace.write(job)
    assert blamed(report(tmp_path)) == [("device", [2])]
