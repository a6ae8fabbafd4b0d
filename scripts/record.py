"""Runs benchmarks, and puts the tables that they print into docs/benchmarks.md: record.py [NAME ...]"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent
PAGE = SCRIPTS.parent / "docs" / "benchmarks.md"
BENCHMARKS = {
    "run": "bench_run.py",
    "start": "bench_start.py",
    "uncompiled": "bench_training.py uncompiled",
    "second_order": "bench_second_order.py",
    "offload": "bench_explain.py offload",
    "floors": "bench_explain.py libraries",
    "rehearsed": "bench_explain.py rehearsed",
    "longest": "bench_explain.py longest",
}


def record(name: str, text: str) -> None:
    """Between `<!-- name -->` and the next `<!-- end -->`."""
    place = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
    PAGE.write_text(re.sub(place, lambda found: f"{found[1]}\n{text}\n\n{found[2]}", PAGE.read_text()))


def measure(name: str) -> bool:
    """Whether it met its targets. A table is kept even if not."""
    script, *words = BENCHMARKS[name].split()
    done = subprocess.run([sys.executable, SCRIPTS / script, *words], stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if rows := [line for line in done.stdout.splitlines() if line.startswith("|")]:
        record(name, "\n".join(rows))
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    if missed := [name for name in names if not measure(name)]:
        sys.exit(f"These failed, or missed a target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
