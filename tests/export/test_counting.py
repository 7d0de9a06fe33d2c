"""Whatever happens, in whatever order, the counts add up and agree with what arrived."""

import tempfile
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from otel_torch._common import faults
from otel_torch._config.settings import settings_from
from otel_torch._export.fanout import ExportFanout
from otel_torch._export.spool_format import read_records
from tests.export.batches import counts, step, within
from tests.support.otlp_server import HANG, OK, PROTOCOLS, RESET, Answer, OtlpServer
from tests.support.processes import wait_until
from tests.support.traces import read_directory

ANSWERS = [OK, RESET, Answer(400), Answer(413, "too large"), Answer(429, retry_after=0), Answer(rejected=2)]


class Counting(RuleBasedStateMachine):
    delivery = None

    @initialize(protocol=st.sampled_from(PROTOCOLS), roomy=st.booleans())
    def start(self, protocol, roomy):
        faults.forget()
        self.folder = tempfile.TemporaryDirectory()
        self.directory, self.roomy = Path(self.folder.name), roomy
        self.server = OtlpServer(protocol).start()
        arguments = {"directory": self.directory, "max_disk": "1GB" if roomy else "20KB"}
        self.delivery = ExportFanout(settings_from(self.server.settings | arguments))
        self.recorded = 0

    @rule(sizes=st.lists(st.integers(1, 12), min_size=1, max_size=4), precious=st.booleans())
    def submit(self, sizes, precious):
        self.delivery.submit([step(self.recorded, size, precious=precious, noise=300) for size in sizes])
        self.recorded += sum(sizes)

    @rule(count=st.integers(1, 9))
    def shed(self, count):
        self.delivery.shed(count, "before_delivery")
        self.recorded += count

    @rule(answers=st.lists(st.sampled_from(ANSWERS), min_size=1, max_size=3))
    def fail_some_requests(self, answers):
        self.server.script.extend(answers)

    @rule(answer=st.sampled_from([HANG, Answer(503)]))
    def go_away_until_all_is_spooled(self, answer):
        self.server.default = answer
        self.submit([3], precious=False)
        wait_until(lambda: "waiting" not in counts(self.delivery.stats(), "otlp") or not self.roomy)

    @rule()
    def come_back(self):
        self.server.recover()

    @rule()
    def flush(self):
        if self.delivery.flush(within(0.05)):
            assert self.server.accepted() == self.recorded

    @invariant()
    def counts_add_up(self):
        stats = self.delivery.stats()
        assert stats["recorded"] == self.recorded
        counts(stats, "files")
        assert counts(stats, "otlp").get("delivered", 0) <= self.server.accepted()

    def teardown(self):
        if self.delivery is None:
            return
        try:
            self.check_the_end()
        finally:
            self.server.stop()
            self.folder.cleanup()

    def check_the_end(self):
        if self.server.default is OK:
            self.delivery.flush(within())
        self.delivery.shutdown(within(0.6))
        wait_until(lambda: "waiting" not in counts(self.delivery.stats(), "otlp"))
        wait_until(
            lambda: counts(self.delivery.stats(), "otlp").get("delivered", 0) == self.server.accepted()
        )
        self.server.spans()  # none came twice
        if self.roomy:
            records = [record for path in self.directory.rglob("*.spool*") for record in read_records(path)]
            unsent = sum(record.spans for record in records if record.request)
            assert counts(self.delivery.stats(), "otlp").get("spooled", 0) == unsent
            assert counts(self.delivery.stats(), "files").get("delivered", 0) == len(
                read_directory(self.directory)
            )
        assert not faults.fault_counts()


TestCounting = Counting.TestCase
TestCounting.settings = settings(
    max_examples=15, stateful_step_count=12, suppress_health_check=list(HealthCheck)
)
