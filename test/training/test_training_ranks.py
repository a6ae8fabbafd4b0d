"""DDP, FSDP2 and tensor parallelism, on two processes with gloo. The checks are in training_ranks.py."""

import subprocess
import sys
from pathlib import Path

import pytest

SCENARIOS = [
    "ddp",
    "deep_ddp",
    "fsdp",
    "fsdp_with_large_weights",
    "offloaded",
    "tensor_parallel",
    "function_over_ddp",
    "gradient_in_the_loss",
    "gradient_through_ddp",
    "function_over_fsdp",
    "one_rank_is_short",
    "uneven_micro_batches",
    "group_for_gpus_only",
    "example",
]
pytestmark = pytest.mark.slow


@pytest.mark.assumption
def test_every_scenario_passes_on_two_ranks():
    """One launch for all of them, as starting the processes takes longer than most do."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    script = [Path(__file__).parents[1] / "search_briefly.py", Path(__file__).with_name("training_ranks.py")]
    done = subprocess.run(
        [*launcher, *script, "aot_eager", *SCENARIOS], capture_output=True, text=True, timeout=900
    )
    passed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("passed ")]
    assert passed == SCENARIOS, done.stderr[-6000:]
    assert done.returncode == 0, done.stderr[-6000:]
