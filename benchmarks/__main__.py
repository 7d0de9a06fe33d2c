"""Runs every benchmark in turn. With `--quick` it only shows that each runs."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent

for benchmark in [HERE / "overhead", *sorted(HERE.glob("[!_]*.py"))]:
    print(f"\n== {benchmark.relative_to(HERE.parent)}", flush=True)
    if code := subprocess.run([sys.executable, benchmark, *sys.argv[1:]], cwd=HERE.parent).returncode:
        sys.exit(code)
