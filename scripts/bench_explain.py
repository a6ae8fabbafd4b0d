"""How near `explain`'s peak is to the allocator's, and what planning an 8B Llama costs.

python scripts/bench_explain.py accuracy [MODEL...] [--budgets none 50%]
python scripts/bench_explain.py 8b
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from models import MODELS

import ac_compile

MIB = 2**20
MOST_ERROR, MOST_SECONDS, MOST_MIB = 0.08, 120, 3 * 1024
# The sizes of Llama 3.1 8B.
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def llama_8b_command(folder: Path) -> list[str]:
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return ["plan", str(folder), *"--batch 8 --seq 4096 --dtype bf16 --device h100 --budget 60GiB".split()]  # noqa: SIM905


def measured_peak(model: torch.nn.Module, args: tuple[torch.Tensor, ...], budget: str | None) -> int:
    torch.compiler.reset()
    compiled = torch.compile(model, backend=ac_compile.backend(budget, on_miss="warn"))
    compiled(*args).backward()
    model.zero_grad()
    return ac_compile.testing.measure_peak(lambda: compiled(*args).backward())


def accuracy(options: argparse.Namespace) -> bool:
    print("| model | budget | explain, MiB | measured, MiB | error |\n|---|---|---|---|---|")
    errors = []
    for name in options.models or MODELS:
        for budget in (None if budget == "none" else budget for budget in options.budgets):
            torch.manual_seed(0)
            model, args, _ = MODELS[name]()
            model, args = model.to(options.device), tuple(arg.to(options.device) for arg in args)
            said = ac_compile.explain(model, args, budget=budget).peak
            seen = measured_peak(model, args, budget)
            errors.append(said / seen - 1)
            print(
                f"| {name} | {budget} | {said / MIB:.1f} | {seen / MIB:.1f} | {errors[-1]:+.1%} |", flush=True
            )
    return max(map(abs, errors)) <= MOST_ERROR


def llama_8b(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("ac-compile"), *llama_8b_command(Path(folder))]
        start = time.perf_counter()
        process = subprocess.Popen([*command, "--html", options.html or Path(folder, "page.html")])
        _, status, usage = os.wait4(process.pid, 0)
    seconds, mib = time.perf_counter() - start, usage.ru_maxrss / 1024
    print(f"\n{seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU, {mib:.0f} MiB resident")
    return status == 0 and seconds <= MOST_SECONDS and mib <= MOST_MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("accuracy"), commands.add_parser("8b")
    first.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}")
    first.add_argument("--budgets", nargs="+", default=["none", "50%"])
    first.add_argument("--device", default="cpu")
    first.set_defaults(run=accuracy)
    second.add_argument("--html", help="keep the page")
    second.set_defaults(run=llama_8b)
    options = parser.parse_args()
    if not options.run(options):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
