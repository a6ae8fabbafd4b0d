"""Trains a small byte-level Llama on Python's own manual, with and without a memory budget."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ac_compile
from ac_compile.testing import measure_peak

BATCH, LENGTH, SHARE = 16, 256, 0.4
MIB = 2**20


def train(backend: str | Callable, steps: int, device: str) -> tuple[list[float], int]:
    """The loss at each step, and the peak of the last."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device).unfold(0, LENGTH, 1)
    loss_of = torch.compile(lambda batch: model(batch, labels=batch).loss, backend=backend, fullgraph=True)
    losses, peak = [], 0

    def step(batch: torch.Tensor) -> None:
        loss = loss_of(batch)
        loss.backward()
        losses.append(loss.item())

    for number in range(1, steps + 1):
        batch = text[torch.randint(len(text), (BATCH,))]
        if number < steps:
            step(batch)
        else:
            peak = measure_peak(step, batch)
        optimizer.step()
        optimizer.zero_grad()
    return losses, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, choices=range(2, 1001), metavar="2..1000")
    steps, device = parser.parse_args().steps, "cuda" if torch.cuda.is_available() else "cpu"

    print(
        f"Training with stock torch.compile on {device}. Compiling is slow...",
        flush=True,
    )
    stock_losses, stock_peak = train("inductor", steps, device)
    budget = int(SHARE * stock_peak)
    print(f"Again with a budget of {SHARE:.0%} of its peak...", flush=True)
    with ac_compile.record_plans() as plans:
        losses, peak = train(ac_compile.backend(budget), steps, device)

    print(f"\n{plans[0]}\n\nstep   stock  ac_compile")
    for number, pair in enumerate(zip(stock_losses, losses, strict=True), 1):
        print("{:4}  {:6.4f}  {:10.4f}".format(number, *pair))
    gap = max(abs(a - b) for a, b in zip(stock_losses, losses, strict=True))
    print(f"\nThe losses differ by at most {gap:.1e}.")
    print(f"Peak: {peak / MIB:.1f} MiB measured, {budget / MIB:.1f} budget, {stock_peak / MIB:.1f} stock.")
    return peak > budget or gap > 1e-2


if __name__ == "__main__":
    raise SystemExit(main())
