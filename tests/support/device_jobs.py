"""Runs scripts that use a CUDA device, real or simulated."""

from tests.support.traces import read_directory


class DeviceJobs:
    def __init__(self, jobs, env):
        self.is_real = "LD_PRELOAD" not in env
        self._jobs = jobs
        self._directory = jobs.directory / "traces"
        self._env = {
            **env,
            "OTEL_TORCH_DIRECTORY": self._directory,
            "OTEL_TORCH_PRINT_SUMMARY": "false",
            # Pauses come when they will, and would turn up in the trees.
            "OTEL_TORCH_SKIP": "gc,loader_start",
            "NCCL_SOCKET_IFNAME": "lo",
        }

    def __call__(self, script, *arguments, **options):
        """Run a script that is set to trace into files. The process comes back with its `spans`."""
        job = self._jobs.run(script, *arguments, env=self._env, **options)
        job.spans = read_directory(self._directory)
        return job
