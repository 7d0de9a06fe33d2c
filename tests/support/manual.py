"""The manual's Python examples."""

import re

from tests.support.processes import ROOT


def python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def example(page, heading):
    """The first Python block under a heading of the manual."""
    return python_blocks((ROOT / "docs" / page).read_text().partition(f"\n## {heading}\n")[2])[0]
