"""Libraries that need an environment of their own. `make test` puts each in a folder under build/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BRIEFLY = HERE.parent / "search_briefly.py"
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
pytestmark = pytest.mark.slow


def passed(library, *command):
    folders = [HERE.parent / "training", *filter(None, [os.environ.get("PYTHONPATH")])]
    path = os.environ["PATH"]
    if library:
        if not (folder := HERE.parents[1] / "build" / library).exists():
            pytest.skip(f"`make test` installs build/{library}")
        folders, path = [folder, *folders], f"{folder / 'bin'}{os.pathsep}{path}"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PATH": path}
    done = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, env=environment, timeout=900
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return sum(line.startswith("passed") for line in done.stdout.splitlines())


def test_transformers_4():
    assert passed("transformers4", BRIEFLY, HERE / "transformers_4.py", "aot_eager") == 1


@pytest.mark.assumption
def test_fsdp1_on_two_ranks():
    assert passed(None, *TWO_RANKS, BRIEFLY, HERE / "engine_ranks.py", "fsdp1", "fsdp1_with_room") == 2


def test_deepspeed_on_two_ranks():
    scenarios = ["zero2", "zero3", "zero3_frees"]
    assert passed("deepspeed", *TWO_RANKS, BRIEFLY, HERE / "engine_ranks.py", *scenarios) == 3
