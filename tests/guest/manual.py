import re

from tests.support.processes import ROOT


def example(page, heading):
    """The first Python block under a heading of the manual."""
    section = (ROOT / "docs" / page).read_text().partition(f"\n## {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
