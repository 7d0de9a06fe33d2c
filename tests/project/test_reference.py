"""The reference pages name all that the code offers, and nothing else. test_contract.py checks the spans'."""

import re
from pathlib import Path

import pytest

import otel_torch
from otel_torch._cli.main import COMMANDS, main
from otel_torch._common import names, status_file
from otel_torch._config import parsers, settings
from otel_torch._export.counters import Dropped
from otel_torch._report.analysis.state import STATES
from otel_torch._report.render.messages import FINDING_KINDS
from tests.project.test_contract import constants
from tests.support.processes import ROOT

FLAG = r"--[a-z][a-z-]*"
STORED = Path(__file__).with_name("stored") / "v1"


def page(name, heading=None):
    text = (ROOT / "docs" / "reference" / f"{name}.md").read_text()
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def quoted(text):
    return set(re.findall(r"`([\w.]+)", text))


def first_column(text):
    """The names in the first column of each table, without the tables' headings."""
    return quoted(" ".join(re.findall(r"^\| (`.*?) \|.*\n(?!\|-)", text + "\n", re.MULTILINE)))


def test_api():
    assert first_column(page("api")) == set(otel_torch.__all__) - {"__version__"}


def test_settings():
    ours = page("settings").partition("\n## ")[0]
    assert first_column(ours) == {option.name for option in (*settings.OPTIONS, *settings.HOOK_OPTIONS)}
    assert quoted(ours.partition("Hooks to leave out")[2]) == set(parsers.HOOK_NAMES)


def test_defaults():
    shown = dict(re.findall(r"^\| `(\w+)` \| `?(\w+)`? \|", page("settings"), re.MULTILINE))
    defaults = vars(settings.Settings()) | vars(settings.HookSettings())
    parse = {option.name: option.parse for option in (*settings.OPTIONS, *settings.HOOK_OPTIONS)}
    assert {name: parse[name](text) for name, text in shown.items()} == {
        name: value for name, value in defaults.items() if isinstance(value, (int, float, str))
    }


# These two take the settings as flags.
@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"run", "doctor"}))
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert set(re.findall(FLAG, page("commands", f"`{command}`"))) == set(re.findall(FLAG, usage))


def test_findings_and_states():
    introduction = page("findings").partition("\n## ")[0]
    assert first_column(introduction) == set(FINDING_KINDS)
    assert quoted(introduction) >= set(STATES)


def test_json_and_tables():
    run = otel_torch.load(STORED)
    assert first_column(page("findings", "JSON")) == run.report.keys()
    for rows in ("findings", "by_rank", "slowest_steps", "outside_steps", "attempts"):
        assert quoted(page("findings", "JSON")) >= run.report[rows][0].keys()
    assert first_column(page("findings", "Wall time")) >= run.report["wall_time_ms"].keys()
    phases = {f"{phase}_ms" for phase in run.report["by_rank"][0]["phases_ms"]}
    assert (
        first_column(page("files", "Tables")) - phases
        == {*run.steps.column_names, *run.spans.column_names} - phases
    )


def test_kinds_and_reasons():
    assert first_column(page("spans").partition("\n## ")[0]) == constants(names.Kind)
    assert first_column(page("delivery", "Counts")) == constants(Dropped)
    assert first_column(page("timing", "Which clock")) == constants(names.Fallback)


def test_file_formats():
    first_line = next(STORED.glob("spool/*")).read_bytes().partition(b"\n")[0].decode()
    assert f"`{first_line}`" in page("files", "The spool")
    assert f"{status_file.SIZE:,} bytes: `{status_file.MAGIC.decode()}`" in page("files", "Status files")
