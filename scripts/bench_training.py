"""Peaks and costs of `compile`: python scripts/bench_training.py [--compiler inductor] [PART ...]

peaks: every step's measured peak under a budget of half the peak with no budget.
trainer: the same over 30 steps of Transformers' Trainer. ranks: the same on two processes.
split: the step time of eight graphs against one. cap: a real memory cap.
cost: the time that bookkeeping takes. uncompiled: the step with compiler="eager", against checkpointing.

It exits with 1 at the first step that passes its budget.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from models import WIDTH, LlamaBlock
from torch import nn

import ac_compile

# The models and the programs for several processes are the tests' own.
KIT = Path(__file__).parents[1] / "test" / "training"
sys.path.insert(0, str(KIT))

from tiny_transformers import FAMILIES, gpt2, llama, text  # noqa: E402
from trainer_runs import examples, run_trainer, with_lora  # noqa: E402
from training_kit import Block, Broken, Stack, rows, train  # noqa: E402

Setting = tuple[str, nn.Module, list[Any], dict[str, Any]]
PEAK_HEADER = "| setting | no budget | budget | each step |\n|---|---|---|---|"
CHECKPOINTING = "llama, `gradient_checkpointing_enable()`"
REFUSED = "gpt2, LoRA"
"""One layer's attention scores put its floor above half. It warns, and is held to the peak that it names."""
ROUNDS = 15


def settings() -> Iterator[Setting]:
    three = [(rows(),)] * 3
    yield "graph breaks", Broken(dropout=0.1), three, {}
    yield "`blocks=`", Stack(), three, {"blocks": Block}
    yield "eager code between graphs", Stack(between=torch.compiler.disable(lambda x: x.sin() * 2)), three, {}
    yield "changing lengths", Stack(), [(rows(count=n),) for n in (600, 1000, 1024, 700)], {"blocks": Block}
    for name, make in FAMILIES.items():
        model, batch = make()
        yield name, model.train(), [batch(8, 64)] * 2, {}
    model = llama(layers=4)[0].train()
    batches = [text(8, 64) | {"use_cache": False}] * 2
    yield "llama, `blocks=`", model, batches, {"blocks": model.model.layers}


def loss_of(result: Any) -> torch.Tensor:
    return getattr(result, "loss", result)


def check_within(name: str, budget: int, peaks: list[int]) -> None:
    if max(peaks) > budget:
        sys.exit(f"{name}: a step peaked at {max(peaks)} bytes, over its budget of {budget}.")


def show_peaks(name: str, usual: int, budget: int, peaks: list[int]) -> None:
    steps = ", ".join(f"{peak // 1024}" for peak in peaks)
    print(f"| {name} | {usual // 1024} | {budget // 1024} | {steps} |", flush=True)
    check_within(name, budget, peaks)


def peaks(compiler: str) -> None:
    print(f"\nPeaks in KiB.\n\n{PEAK_HEADER}")
    for name, model, batches, options in settings():
        torch.compiler.reset()
        usual = max(train(copy.deepcopy(model), batches, loss_of)[0])
        ac_compile.compile(model, usual // 2, compiler=compiler, tiling=False, on_miss="warn", **options)
        show_peaks(name, usual, usual // 2, train(model, batches, loss_of)[0])


def trainer_settings() -> Iterator[tuple[str, nn.Module, Callable[..., Any]]]:
    for name, make in FAMILIES.items():
        yield name, *make()
    yield REFUSED, with_lora(gpt2()[0]), text
    yield CHECKPOINTING, *llama()


def trainer(compiler: str) -> None:
    print("\nPeaks in KiB under Trainer.\n")
    print(
        "| setting | no budget | budget | first step | highest step | losses differ by |"
        + "\n"
        + "|---" * 6
        + "|"
    )
    for name, model, batch in trainer_settings():
        torch.compiler.reset()
        dataset, settings = examples(batch), {"compiler": compiler, "tiling": False}
        usual = run_trainer(ac_compile.compile(copy.deepcopy(model), **settings), dataset)
        budget = max(usual.peaks) // 2
        if name == CHECKPOINTING:
            model.gradient_checkpointing_enable()
        found = run_trainer(ac_compile.compile(model, budget, on_miss="warn", **settings), dataset)
        sizes = (max(usual.peaks), budget, found.peaks[0], max(found.peaks))
        gap = max(abs(a - b) for a, b in zip(found.losses, usual.losses, strict=True))
        print(f"| {name} | {' | '.join(str(size // 1024) for size in sizes)} | {gap:.1g} |", flush=True)
        check_within(name, ac_compile.summary(model).peak if name == REFUSED else budget, found.peaks)


def ranks(compiler: str) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launcher, str(KIT / "training_ranks.py"), compiler, "ddp", "fsdp", "tensor_parallel"]
    print(f"\nPeaks in KiB on rank 0 of 2.\n\n{PEAK_HEADER}")
    for line in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines():
        _, name, figures = line.split(maxsplit=2)
        show_peaks(name, **json.loads(figures))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(LlamaBlock() for _ in range(8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def split(compiler: str) -> None:
    model, x = Decoder(), torch.randn(4, 256, WIDTH, requires_grad=True)
    budget = train(copy.deepcopy(model), [(x,)], torch.sum)[0][0] // 2
    ways = {
        name: ac_compile.compile(copy.deepcopy(model), budget, blocks=blocks, compiler=compiler, tiling=False)
        for name, blocks in (("one graph", None), ("eight graphs", LlamaBlock))
    }
    found = {name: train(way, [(x,)] * 2, torch.sum)[0][-1] for name, way in ways.items()}
    # In turns, so that a busy machine slows both alike.
    rounds = [
        [cpu_seconds(lambda w=way: w(x).sum().backward()) for way in ways.values()] for _ in range(ROUNDS)
    ]
    print(f"\nEight Llama blocks within {budget // 1024} KiB.\n\n| | peak, KiB | step time |\n|---|---|---|")
    for index, name in enumerate(ways):
        ratio = statistics.median(times[index] / times[0] for times in rounds)
        print(f"| {name} | {found[name] // 1024} | x{ratio:.3f} |")


def cpu_seconds(step: Callable[[], None]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def cap(_: str) -> None:
    print("\nA job whose activations exceed its data limit.\n\n| | result |\n|---|---|")
    command = [sys.executable, str(KIT / "capped_job.py")]
    for line in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines():
        print(f"| {line.replace(':', ' |')} |")


def cost(compiler: str) -> None:
    """On a few rows, so that what `compile` adds to a bare backend's step stands out from the noise."""
    print("\nBookkeeping.\n\n| | ms a step |\n|---|---|")
    for name, depth, is_apart in (
        ("one graph, 48 parameters", 12, False),
        ("40 blocks", 40, True),
        ("400 blocks", 400, True),
    ):
        torch.compiler.reset()
        model, x = Stack(depth), rows(count=2).requires_grad_()
        bare, backend = copy.deepcopy(model), ac_compile.backend("1GiB", compiler=compiler)
        for part in bare.blocks if is_apart else [bare]:
            part.compile(backend=backend)
        ac_compile.compile(model, "1GiB", blocks=Block if is_apart else None, compiler=compiler)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The bare backend's, of its budget being for each graph.
            rounds = [
                [cpu_seconds(lambda m=m, x=x: m(x).backward()) for m in (model, bare)] for _ in range(40)
            ]
        ours, theirs = map(min, zip(*rounds, strict=True))
        print(f"| {name} | {1000 * (ours - theirs):.2f} |", flush=True)

    def nested(x: torch.Tensor, depth: int) -> torch.Tensor:
        with ac_compile.recompute():
            return nested(x.sin(), depth - 1).tanh() if depth else x

    for depth in (40, 400):
        seconds = min(cpu_seconds(lambda d=depth: nested(x, d).sum().backward()) for _ in range(5))
        print(f"| `recompute`, {depth} deep | {1000 * seconds:.0f} |")


def uncompiled(_: str) -> None:
    print('\nStep time with compiler="eager", over checkpointing\'s.\n')
    print("| width, tokens | at its peak | with memory to spare | no checkpointing |\n|---|---|---|---|")
    for width, tokens in ((64, 256), (256, 1024)):
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=8, use_cache=False, **sizes)
        plain, ids = transformers.LlamaForCausalLM(config).train(), torch.randint(256, (2, tokens // 2))
        theirs = copy.deepcopy(plain)
        theirs.gradient_checkpointing_enable()

        def step(model: nn.Module, ids: torch.Tensor = ids) -> None:
            model(input_ids=ids, labels=ids).loss.backward()
            model.zero_grad()

        peak = ac_compile.testing.measure_peak(step, theirs)
        ours = [ac_compile.compile(copy.deepcopy(plain), each, compiler="eager") for each in (peak, "1GiB")]
        models = [theirs, *ours, plain]
        rounds = [[cpu_seconds(partial(step, model)) for model in models] for _ in range(8)]
        checkpointing, *others = map(min, zip(*rounds, strict=True))
        ratios = " | ".join(f"{seconds / checkpointing:.2f}" for seconds in others)
        print(f"| {width}, {tokens} | {ratios} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (peaks, trainer, ranks, split, cap, cost, uncompiled)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--compiler", default="aot_eager", choices=["aot_eager", "inductor"])
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in options.parts or parts:
        parts[name](options.compiler)


if __name__ == "__main__":
    main()
