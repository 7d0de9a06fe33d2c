"""Follows docs/tutorial.md, block by block."""

import re
import shlex

import pytest

from tests.support.processes import ROOT, free_port

pytestmark = pytest.mark.backend

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()


def patched(text, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert text.count(old) == 1
    return text.replace(old, new)


def with_any_figures(text):
    """A pattern for this output, however it is wrapped. A rank's or a line's number is no figure."""
    figure = r"[\d.,]+(?: [mµ]?s\b|%)"
    return figure.join(map(re.escape, re.split(figure, " ".join(text.split()))))


def test_a_new_user_finds_the_slow_line_and_proves_the_gain(jobs, jaeger):
    script, printed = jobs.directory / "train.py", ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL, re.DOTALL):
        if language == "python":
            script.write_text(block)
        elif language == "diff":
            script.write_text(patched(script.read_text(), block))
        elif language == "text":
            assert re.match(with_any_figures(block), " ".join(printed.split())), printed
        else:
            for line in block.splitlines():
                line = line.replace("localhost:4318", jaeger.http_endpoint)
                line = line.replace(
                    "torchrun", f"torchrun --master-addr 127.0.0.1 --master-port {free_port()}"
                )
                printed = jobs.command(*shlex.split(line)).stdout

    (trace,) = jaeger.search("train", tags='{"torch.step": "50"}')
    names = [span["operationName"] for span in trace["spans"]]
    assert {"rank 0", "rank 1", "data", "all_reduce"} <= set(names)
    assert (jobs.directory / "before.html").exists()
