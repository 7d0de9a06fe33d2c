"""A real Prometheus, run from the files in deploy/prometheus, on a faster clock."""

import json
import re
import subprocess
import urllib.parse
import urllib.request

from tests.backends import programs
from tests.backends.server import free_address
from tests.support.processes import PATIENCE, wait_until

SPEED_UP = 120
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def sped_up(text):
    """With each duration, such as `5m`, that many times shorter."""
    return re.sub(r"\b(\d+)([smh])\b", lambda m: f"{int(m[1]) * _SECONDS[m[2]] * 1000 // SPEED_UP}ms", text)


class Prometheus:
    def __init__(self, target, directory):
        for path in (programs.DEPLOY / "prometheus").iterdir():
            (directory / path.name).write_text(sped_up(path.read_text()).replace("jaeger:8889", target))
        self._address, self._log = free_address(), directory / "prometheus.log"
        self._argv = [
            programs.required(programs.PROMETHEUS) / "bin" / "prometheus",
            f"--config.file={directory / 'config.yaml'}",
            f"--storage.tsdb.path={directory / 'data'}",
            f"--web.listen-address={self._address}",
        ]

    def __enter__(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._argv, stderr=log)
        wait_until(self._ready)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait(PATIENCE)

    def query(self, expression):
        """The labels and the value of each series."""
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.urlopen(url, timeout=PATIENCE) as answer:
            return [(each["metric"], float(each["value"][1])) for each in json.load(answer)["data"]["result"]]

    def _ready(self):
        assert self._process.poll() is None, self._log.read_text()
        return "Server is ready" in self._log.read_text()
