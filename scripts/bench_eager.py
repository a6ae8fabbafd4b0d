"""Eager checkpointing of every block, ours beside PyTorch's: `python scripts/bench_eager.py [model ...]`.

Prints a Markdown table. Exits with 1 if a gradient differs from plain eager's or a peak is more
than 5% above `torch.utils.checkpoint`'s. Times are noisy, so a miss there is only marked.
"""

from __future__ import annotations

import argparse
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from models import MODELS, Workload
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ac_compile
from ac_compile.testing import measure_peak

aten = torch.ops.aten
HEAVY = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]
PEAK_LIMIT, TIME_LIMIT, SELECTIVE_TIME_LIMIT = 1.05, 1.10, 1.00


def torch_checkpoint(block: nn.Module, **options: Any) -> None:
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **options)


SETTINGS: dict[str, Callable[[nn.Module], object]] = {
    "plain": lambda block: None,
    "torch": torch_checkpoint,
    "ours": ac_compile.checkpoint_module,
    "torch selective": functools.partial(
        torch_checkpoint, context_fn=functools.partial(create_selective_checkpoint_contexts, HEAVY)
    ),
    "ours selective": functools.partial(ac_compile.checkpoint_module, policy=HEAVY),
}


def build(name: str, setting: str) -> Workload:
    torch.manual_seed(0)
    workload = MODELS[name]()
    for block in workload.blocks:
        SETTINGS[setting](block)
    return workload


def step(workload: Workload) -> list[Tensor]:
    torch.manual_seed(1)
    return list(torch.autograd.grad(workload.model(*workload.args), list(workload.model.parameters())))


def peak_and_gradients(workload: Workload) -> tuple[int, list[Tensor]]:
    gradients: list[Tensor] = []
    return measure_peak(lambda: gradients.extend(step(workload))), gradients


def fastest_times(workloads: dict[str, Workload], rounds: int) -> dict[str, float]:
    """Processor time, with the settings taking turns so that drift hits them alike."""
    best = dict.fromkeys(workloads, math.inf)
    for turn in range(rounds):
        for setting in sorted(workloads, reverse=bool(turn % 2)):
            start = time.process_time()
            step(workloads[setting])
            best[setting] = min(best[setting], time.process_time() - start)
    return best


def cell(ours: float, theirs: float, limit: float = math.inf) -> str:
    return f"{ours:.0f} / {theirs:.0f} = {ours / theirs:.2f}" + (" (over)" if ours > limit * theirs else "")


def compare(name: str, rounds: int) -> bool:
    """Print the model's row, and return whether its gradients and its peak are as promised."""
    workloads = {setting: build(name, setting) for setting in SETTINGS}
    measured = {setting: peak_and_gradients(workload) for setting, workload in workloads.items()}
    mib = {setting: peak / 2**20 for setting, (peak, _) in measured.items()}
    expected = measured["plain"][1]
    exact = all(all(map(torch.equal, measured[ours][1], expected)) for ours in ("ours", "ours selective"))
    del workloads["plain"]
    ms = {setting: 1000 * seconds for setting, seconds in fastest_times(workloads, rounds).items()}
    cells = [
        name,
        f"{mib['plain']:.0f}",
        cell(mib["ours"], mib["torch"], PEAK_LIMIT),
        cell(ms["ours"], ms["torch"], TIME_LIMIT),
        cell(mib["ours selective"], mib["torch selective"]),
        cell(ms["ours selective"], ms["torch selective"], SELECTIVE_TIME_LIMIT),
        "bitwise" if exact else "DIFFERENT",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return exact and mib["ours"] <= PEAK_LIMIT * mib["torch"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps for each setting")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model named {min(unknown)!r}; choose from {', '.join(MODELS)}")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; it must be at least 1")
    torch.set_num_threads(1)
    print(f"Ours / PyTorch {torch.__version__}'s, every block checkpointed, on one CPU thread.\n")
    print("| model | plain MiB | peak MiB | step ms | selective peak MiB | selective step ms | gradients |")
    print("|---" * 7 + "|")
    return 0 if all([compare(name, options.rounds) for name in options.models or MODELS]) else 1


if __name__ == "__main__":
    raise SystemExit(main())
