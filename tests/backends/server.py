"""Runs a Collector, or Jaeger, which is one, from a config in deploy/ on free loopback ports."""

import json
import socket
import subprocess

from tests.support.processes import PATIENCE, environment, free_port, wait_until


def free_address():
    return f"127.0.0.1:{free_port()}"


def listens(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


class Server:
    """`overlay` is merged over the config, and `env` fills in its variables."""

    def __init__(self, program, config, directory, overlay=None, **env):
        self._http, self._grpc = free_address(), free_address()
        self.http_endpoint, self.grpc_endpoint = f"http://{self._http}", f"http://{self._grpc}"
        self.data = directory / "data"
        self.data.mkdir(parents=True)
        protocols = {"http": {"endpoint": self._http}, "grpc": {"endpoint": self._grpc}}
        changes = directory / "overlay.json"
        changes.write_text(json.dumps({"receivers": {"otlp": {"protocols": protocols}}, **(overlay or {})}))
        self._argv = [program, "--config", config, "--config", changes]
        self._env = environment(DATA_DIR=self.data, OTEL_TRACES_SAMPLER="always_off", **env)
        self._log = directory / "server.log"
        self.process = None

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        """Start, or start again with the same ports and storage, and wait until it listens."""
        assert self.process is None, "already running"
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._argv, env=self._env, stdout=log, stderr=log)
        wait_until(self._ready)
        return self

    def stop(self):
        if self.process:
            self.process.terminate()
            self._reap()

    def kill(self):
        """End it as a crash would."""
        if self.process:
            self.process.kill()
            self._reap()

    def _reap(self):
        self.process.wait(PATIENCE)
        self.process = None

    def _ready(self):
        assert self.process.poll() is None, self.log
        # Receivers start last, so everything else is up by then.
        return listens(self._http) and listens(self._grpc)
