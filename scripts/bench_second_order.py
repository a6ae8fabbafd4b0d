"""Losses that hold a gradient, within a share of eager's peak: a force field and a physics-informed network.

The force field has a new number of atoms and edges in each batch. Times are processor time on one thread.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench import keep_freed_pages
from torch import Tensor, nn

import ac_compile

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import force_field

SHARE, BATCHES, ROUNDS, MIB = 0.25, 4, 5, 2**20
Loss = Callable[[nn.Module, Any], Tensor]


def heat_residual(model: nn.Module, points: Tensor) -> Tensor:
    at = points.clone().requires_grad_()
    (first,) = torch.autograd.grad(model(at).sum(), at, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), at, create_graph=True)
    return (first[:, 1] - 0.1 * second[:, 0]).square().mean()


def network(width: int = 64, depth: int = 5) -> nn.Module:
    hidden = (part for _ in range(depth - 1) for part in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))


def step(loss: Loss, model: nn.Module, batch: Any) -> None:
    loss(model, batch).backward()
    model.zero_grad()


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def compare(name: str, eager: Loss, model: nn.Module, batches: Sequence[Any]) -> bool:
    def peak(loss: Loss) -> int:
        return max(ac_compile.testing.measure_peak(step, loss, model, batch) for batch in batches)

    def epoch(loss: Loss) -> None:
        for batch in batches:
            step(loss, model, batch)

    usual = peak(eager)
    ours = ac_compile.compile(eager, budget := int(SHARE * usual))
    found = peak(ours)
    torch.testing.assert_close(ours(model, batches[0]), eager(model, batches[0]), rtol=1e-4, atol=0)
    rounds = [[seconds(partial(epoch, loss)) for loss in (eager, ours)] for _ in range(ROUNDS)]
    theirs, own = map(min, zip(*rounds, strict=True))
    print(f"| {name} | {usual / MIB:.0f} | {found / MIB:.0f} | {own / theirs:.2f} |", flush=True)
    return found <= budget and own <= theirs


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_pages()
    print("| model | eager's peak, MiB | our peak | step time over eager's |\n|---|---|---|---|")
    molecules = list(force_field.batches(BATCHES, count=16))
    met = [
        compare("SchNet, on forces", force_field.loss_of, force_field.schnet(), molecules),
        compare("The heat equation", heat_residual, network(), [torch.rand(16384, 2)] * 2),
    ]
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
