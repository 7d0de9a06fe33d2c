import importlib
import shlex

import pytest

from otel_torch._cli.main import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_help_ends_in_an_example_that_the_command_accepts(command, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    program, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (program, words[0]) == ("otel-torch", command)
    monkeypatch.setattr(importlib.import_module(f"otel_torch._cli.{command}"), "run", lambda arguments: 42)
    assert main(words) == 42


def test_no_command_is_an_error_that_lists_them(capsys):
    assert main([]) == 2
    assert set(capsys.readouterr().err.split()) >= COMMANDS.keys()
