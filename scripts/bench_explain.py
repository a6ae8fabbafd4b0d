"""What the command costs, and how near its figures are to what `compile` builds.

python scripts/bench_explain.py [PART ...]

commands: the time and memory of three real questions. here: this machine's CPU, against the allocator.
libraries: the same with bitsandbytes, PEFT, DDP and FSDP, and for deep models.
rehearsed: a GPU that is not there, against a rehearsal. longest: the same for an 8B Llama at 512K tokens.
offload: the jobs for which others have published figures, with one technique more in each row.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# The rehearsal's process imports this file, and has to be set up before torch is loaded.
sys.path.insert(0, str(Path(__file__).parents[1] / "test" / "cuda"))

import backstage

MIB, MOST_ERROR, MOST_MIB = 2**20, 0.08, 1536
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 2**20,
}
WIDER = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
NARROWER = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
}
NARROWER["tie_word_embeddings"] = True
CONFIGS = {"8b.json": LLAMA_8B, "70b.json": LLAMA_8B | WIDER, "3b.json": LLAMA_8B | NARROWER}
QLORA = "8b.json --dtype bf16 --lora 16 --quantize nf4 --seq 8k --device 4090"
LONGEST = "8b.json --dtype bf16 --lora 16 --seq 512k --device h100"
MOST_SECONDS = {QLORA: 25, "70b.json --dtype bf16 --gpus 16 --seq 8k --device h100": 40, LONGEST: 25}
LONG = "8b.json --dtype bf16 --lora 32 --quantize nf4 --device 4090"
FULL = "3b.json --dtype bf16 --batch 2 --seq 4096 --device a100"
IN_BACKWARD = f"{FULL} --optimizer-in-backward --memory 23.8GiB"  # 2 GiB of that are kept free.


class Job(NamedTuple):
    words: str
    most_gib: float
    most_slowdown: float
    """With `most_gib`, what counts as no regression."""
    published: str = ""


OFFLOAD_JOBS = {
    "Llama 3.1 8B, QLoRA of rank 32, RTX 4090, 78,475 tokens": Job(f"{LONG} --seq 78475", 21.5, math.inf),
    "+ offload": Job(f"{LONG} --seq 78475 --offload 64GiB", 21.5, 1.15, "Unsloth's longest, at about 1.35"),
    "+ 204,800 tokens": Job(f"{LONG} --seq 200k --offload 64GiB", 21.5, 1.45),
    "Llama 3.2 3B, full fine-tuning, A100, 2 x 4,096 tokens": Job(
        f"{FULL} --budget min", 24.9, 1.27, "torchtune: 24.9 GiB at 1.27"
    ),
    "+ the optimizer in the backward": Job(IN_BACKWARD, 21.8, 1.3, "torchtune: 23.1 GiB"),
    "+ offload too": Job(f"{IN_BACKWARD} --offload 64GiB", 21.8, 1.2, "torchtune: 21.8 GiB"),
}


def plan(words: str, folder: Path) -> tuple[dict, float, float]:
    """The report, and the processor seconds and resident MiB that it took. Its page is left in the folder."""
    for name, config in CONFIGS.items():
        (folder / name).write_text(json.dumps(config))
    command = [Path(sys.executable).with_name("ac-compile"), "plan", *words.split(), "--quiet"]
    outputs = ["--json", "plan.json", "--html", "plan.html"]
    _, _, usage = os.wait4(subprocess.Popen(command + outputs, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    return (
        json.loads((folder / "plan.json").read_text()),
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / 1024,
    )


def commands(folder: Path) -> list[bool]:
    print("| `ac-compile plan` | fits | total, GiB | seconds | process MiB |" + "\n" + "|---" * 5 + "|")
    met = []
    for words, most in MOST_SECONDS.items():
        report, seconds, mib = plan(words, folder)
        print(f"| `{words}` | {report['fits']} | {report['total'] / 2**30:.1f} | {seconds:.0f} | {mib:.0f} |")
        met.append(report["fits"] and seconds <= most and mib <= MOST_MIB)
    return met


def offload(folder: Path) -> list[bool]:
    print("| job | total, GiB | host, GiB | time | published | seconds to plan |" + "\n" + "|---" * 6 + "|")
    met = []
    for name, job in OFFLOAD_JOBS.items():
        report, seconds, _ = plan(job.words, folder)
        total, host, slowdown = report["total"] / 2**30, report["host"] / 2**30, report["slowdown"]
        figures = f"{total:.2f} | {host:.0f} | {slowdown:.2f} | {job.published} | {seconds:.0f}"
        print(f"| {name} | {figures} |", flush=True)
        is_planned_well = report["fits"] and total <= job.most_gib and slowdown <= job.most_slowdown
        met.append(is_planned_well and seconds <= 25)
    return met


def floor_row(name: str, floor: int, built: int, seen: int, promised: int | None = None) -> bool:
    """`promised` is for the step that was counted, if that is not the one that was built."""
    sizes = " | ".join(f"{size / MIB:.1f}" for size in (floor, built, seen))
    print(f"| {name} | {sizes} | {floor / built - 1:+.1%} |", flush=True)
    return seen <= (promised or built) and built <= floor <= (1 + MOST_ERROR) * built


def here(_: Path) -> list[bool]:
    import torch
    from models import MODELS

    import ac_compile

    def compare(name: str) -> bool:
        torch.compiler.reset()
        model, args, _ = MODELS[name]()
        floor = ac_compile.explain(model, args).floor
        with ac_compile.record_plans() as plans:
            seen = ac_compile.testing.measure_peak(lambda: ac_compile.compile(model, "min")(*args).backward())
        return floor_row(name, floor, plans[-1].peak, seen)

    return list(map(compare, MODELS))


def libraries(folder: Path) -> list[bool]:
    """The step that is counted runs the report's own line. The other ranks are torch's fake ones."""
    import setups
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    import ac_compile

    def started(setup: setups.Setup, line: str) -> torch.nn.Module:
        torch.compiler.reset()
        exec(line, {"ac_compile": ac_compile, "torch": torch}, names := {"model": setup.before_compiling()})
        return setup.after_compiling(names["model"])

    @torch._dynamo.config.patch(optimize_ddp=True)  # The line may change it.
    def compare(name: str, setup: setups.Setup) -> bool:
        (folder / "small.json").write_text(json.dumps(setup.config()))
        report, batch = (
            plan(f"small.json --device cpu --budget min {setup.options()}", folder)[0],
            setup.batch(),
        )
        model = started(setup, report["python"])
        for _ in range(3):  # DDP makes its buckets again in the second step.
            seen = ac_compile.testing.measure_peak(lambda: model(**batch).loss.backward())
            model.zero_grad()
        try:
            started(setup, "model = ac_compile.compile(model, '1KiB', loss_only=True)")(**batch)
        except ac_compile.BudgetError as refusal:
            return floor_row(name, report["floor"], refusal.floor, seen, report["floor"])
        raise AssertionError("No step fits in 1 KiB.")

    torch.distributed.init_process_group("fake", rank=0, world_size=setups.GPUS, store=FakeStore())
    return [compare(*item) for item in setups.SETUPS.items()]


def rehearsed(folder: Path) -> list[bool]:
    import scenes
    import torch

    import ac_compile

    def compare(build, attention: str) -> bool:
        with torch.device("meta"):
            model, batch = build()
        batch = [x.bfloat16() if x.is_floating_point() else x for x in batch]
        floor = ac_compile.explain(model.bfloat16().train(), batch, device="h100").floor
        built = stage.submit(scenes.train, build, attention, "min", "compile").result()
        return floor_row(build.__name__, floor, built.plan.peak, built.peak)

    with backstage.start(folder) as stage:
        others = (scenes.llama, scenes.long_llama, scenes.resnet, scenes.unet)
        return [compare(scenes.gpt2, "efficient"), *(compare(build, "flash") for build in others)]


def longest(folder: Path) -> list[bool]:
    """The budget is the report's floor, so `compile` raises if it cannot build that."""
    import scenes

    floor = plan(LONGEST, folder)[0]["floor"]
    with backstage.start(folder) as stage:
        built = stage.submit(scenes.train, scenes.adapted_8b, "flash", floor, "compile").result()
    return [floor_row("8B with LoRA, 512K tokens", floor, built.plan.peak, built.peak)]


def main() -> None:
    parts = {part.__name__: part for part in (commands, offload, here, libraries, rehearsed, longest)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    options, met = parser.parse_args(), []
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in options.parts or parts:
        if name not in ("commands", "offload"):
            print(f"\n| {name}, MiB | our floor | `compile` | counted | error |" + "\n" + "|---" * 5 + "|")
        with tempfile.TemporaryDirectory() as folder:
            met += parts[name](Path(folder))
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
