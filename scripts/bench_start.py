"""The wait before training runs at full speed, beside stock torch.compile, with empty and with warm caches.

Each figure is from a process of its own, in processor seconds with the C++ compiler's included.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile

import torch
from models import llama

import ac_compile

STEPS = 4
STOCK = "stock"


def wait_of(layers: int, budget: str) -> float:
    """What the steps took, beyond what they take once all is compiled."""
    torch.set_num_threads(1)
    torch.compile(torch.cos)(torch.zeros(8))  # Inductor tries out the C++ compiler once.
    model, args, _ = llama(layers)
    run = torch.compile(model) if budget == STOCK else ac_compile.compile(model, budget)
    spent = []
    for _ in range(STEPS):
        before = sum(os.times()[:4])
        run(*args).backward()
        model.zero_grad()
        spent.append(sum(os.times()[:4]) - before)
    return sum(spent) - STEPS * min(spent)


def cold_and_warm(layers: int, budget: str) -> list[float]:
    command = [sys.executable, __file__, "--one", "--layers", str(layers), "--budgets", budget]
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return [float(subprocess.check_output(command, env=settings).split()[-1]) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--budgets", nargs="+", default=["40%", "auto"])
    parser.add_argument("--one", action="store_true", help="measure the first of each in this process")
    options = parser.parse_args()
    if options.one:
        print(wait_of(options.layers[0], options.budgets[0]))
        return
    print("| layers | budget | cold, s | warm, s |\n|---|---|---|---|")
    for layers in options.layers:
        for budget in (STOCK, *options.budgets):
            cold, warm = cold_and_warm(layers, budget)
            print(f"| {layers} | {budget} | {cold:.0f} | {warm:.1f} |", flush=True)


if __name__ == "__main__":
    main()
