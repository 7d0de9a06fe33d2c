"""Real jobs that end in a chosen way, and what a report should say of each. The benchmark uses them too."""

import dataclasses
import json
from pathlib import Path

from tests.support import forked_launch
from tests.support.processes import free_port

JOB = Path(__file__).with_name("ending_job.py")
HEALTHY = ("return", "exit_0", "upload")
CAUSES = {
    "raise": "exception",
    "oom": "out_of_memory",
    **dict.fromkeys(("exit", "quit", "hard_exit", "uneven"), "exit"),
    **dict.fromkeys(("kill", "term", "segv", "abort"), "killed"),
    "timeout": "hang",
}
PLACES = ("data", "forward", "after forward", "backward", "after optimizer")


@dataclasses.dataclass
class Ending:
    how: str
    launcher: str = "otel-torch"  # or "torchrun", with `instrument()` in the script, or "untraced"
    ranks: int = 3
    steps: int = 12
    rank: int = 1
    step: int = 7
    place: str = "after forward"
    peers_busy_s: float = 0  # so that torchrun stops them before they miss the rank, as with NCCL
    peers_handle_sigterm: bool = False
    wraps_errors: bool = False
    has_faulthandler: bool = False
    resumes_at: int | None = None  # the step from which a second attempt goes on

    def __str__(self):
        return f"{self.how}-{self.launcher}"

    def start(self, jobs, forked=True, **settings):
        """`settings` are otel-torch's."""
        settings |= {"stall_timeout": 1} if self.how == "upload" else {}
        command = ["otel-torch", "run", "--"] if self.launcher == "otel-torch" else []
        command += ["torchrun", f"--nproc-per-node={self.ranks}", f"--master-port={free_port()}"]
        command += [f"--max-restarts={int(self.resumes_at is not None)}", "--master-addr=127.0.0.1"]
        command += [JOB, json.dumps(dataclasses.asdict(self))]
        env = {f"OTEL_TORCH_{name.upper()}": value for name, value in settings.items()}
        env |= {"TMPDIR": jobs.directory, "PYTHONFAULTHANDLER": "1" * self.has_faulthandler}
        if forked:
            return jobs.start(Path(forked_launch.__file__), *command, env=env)
        return jobs.start_command(*command, env=env)

    @property
    def truth(self):
        """As `verdict_of` gives it."""
        return ("finished", None, None) if self.how in HEALTHY else ("failed", [self.rank], CAUSES[self.how])


def verdict_of(report):
    """The state, the ranks that failed first, and how."""
    for finding in report["findings"]:
        if finding["kind"] in ("crash", "hang"):
            return report["state"], finding["ranks"], finding["details"].get("cause", finding["kind"])
    return report["state"], None, None
