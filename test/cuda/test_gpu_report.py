"""`make gpu-report`, at its small size on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_report.py"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")]
ONE_OF_EACH_KIND = [
    'compile, "auto", under a cap',
    "a function's budget",
    "offload, and the link's speed",
    "one rank of DDP",
    "peak of llama",
    'Llama, compile "50%"',
    "Llama, eager, gradient checkpointing",
    "tests",
]


def report(script, folder, checks, *arguments):
    command = [sys.executable, script, "--device", "cpu", "--out", folder, "--only", *checks, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = json.loads((folder / "gpu-report.json").read_text())["results"]
    table = (folder / "gpu-report.md").read_text()
    assert [row["check"] for row in rows] == checks
    assert all(f"| {row['check']} | {row['state']} |" in table for row in rows)
    return done.returncode, rows


def test_each_kind_of_check_passes(tmp_path):
    code, rows = report(Path(__file__).with_name("brief_report.py"), tmp_path, ONE_OF_EACH_KIND)
    assert [row for row in rows if row["state"] != "passed"] == [] and code == 0
    assert sum("step ms" in row for row in rows) == 2 and rows[-1]["passed"] > 0


def test_a_run_that_is_out_of_time_says_so_and_still_leaves_its_files(tmp_path):
    code, rows = report(SCRIPT, tmp_path, ONE_OF_EACH_KIND[-3:], "--minutes", "0.001")
    assert {row["state"] for row in rows} == {"out of time"} and code == 1
