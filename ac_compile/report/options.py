"""The command's arguments, read as people type them."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..budget import Budget, parse_budget
from ..cost.devices import GPUS
from ..versions import __version__
from .adapters import QUANTIZATIONS
from .holdings import STRATEGIES

DTYPES = {
    name: dtype
    for dtype, names in (
        (torch.bfloat16, "bf16 bfloat16"),
        (torch.float16, "fp16 float16 f16 half"),
        (torch.float32, "fp32 float32 f32 float"),
    )
    for name in names.split()
}
# The bytes of state for each element of a parameter whose own elements take `size` bytes.
OPTIMIZERS: dict[str, Callable[[int], int]] = {
    "adamw": lambda size: 2 * size,
    "adamw-fp32": lambda size: 8 + 4 * (size < 4),  # Float32 moments, and a master copy of narrower weights.
    "adamw-8bit": lambda size: 2,
    "momentum": lambda size: size,
    "none": lambda size: 0,
}
_OPTIMIZER_ALIASES = {"adam": "adamw", "adam-fp32": "adamw-fp32", "adam-8bit": "adamw-8bit", "sgd": "none"}
EXIT_CODES = "exit codes: 0 the step fits, 1 it does not fit, 2 bad input, 3 a fault in ac_compile"


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would take "-24GiB" for an unknown option, and say only that a value is missing."""
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            is_value = words and re.fullmatch(r"--[\w-]+", words[-1]) and re.match(r"-[\d.]", word)
            words.append(f"{words.pop()}={word}" if is_value else word)
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="ac-compile", description="Memory budgets for torch.compile.")
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    summary = "say whether a training step fits, without running it"
    plan = top.add_subparsers(required=True, metavar="plan").add_parser(
        "plan", help=summary, description=f"{summary.capitalize()}.", epilog=EXIT_CODES
    )
    add = plan.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Transformers name, folder or config file, or package.module:function",
    )
    add(
        "--batch",
        "--batch-size",
        type=_count,
        metavar="N",
        help="samples in the step on one GPU (default: 1)",
    )
    add(
        "--seq",
        "--seq-len",
        type=_count,
        metavar="N",
        help="tokens in a sample; 4k is 4096 (default: up to 2048)",
    )
    add("--dtype", type=_dtype, help="of the weights: bf16, fp16 or fp32 (default: the model's own)")
    add("--autocast", type=_half_dtype, metavar="DTYPE", help="run under torch.autocast, with bf16 or fp16")
    add("--lora", type=_count, metavar="RANK", help="freeze the model, and train adapters of this rank")
    add(
        "--lora-targets",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the layers to adapt, such as q_proj,v_proj (default: every linear layer but the head)",
    )
    add(
        "--quantize",
        metavar="|".join(QUANTIZATIONS),
        help="the frozen weights: nf4 or int8 (default: as the config says)",
    )
    add("--gpus", type=_count, default=1, metavar="N", help="the figures are for one of them (default: 1)")
    add(
        "--strategy",
        default="fsdp",
        metavar="|".join(STRATEGIES),
        help="across the GPUs: fsdp or ddp (default: fsdp)",
    )
    add("--accumulate", type=_count, default=1, metavar="N", help="micro-steps for each update (default: 1)")
    add("--device", help=f"cpu, cuda, or a GPU that need not be here: {', '.join(GPUS)}")
    add(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="the device's whole memory, as for a card that is not listed",
    )
    add(
        "--budget",
        type=_budget,
        default=Budget(),
        help="for the step, above weights and optimizer state: 60GiB, 50%% or min (default: what is left)",
    )
    add(
        "--optimizer",
        type=_optimizer,
        default="adamw",
        help="whose state to count: adamw (two moments in the weights' type), adamw-fp32 (float32 moments "
        "and master weights), adamw-8bit, momentum or none (default: adamw)",
    )
    add("--optimizer-in-backward", action="store_true", help="apply and drop each gradient as it is made")
    add(
        "--offload",
        type=_offload,
        default=0,
        metavar="SIZE",
        help="host memory for saved tensors, for each GPU",
    )
    add("--html", type=_new_file, metavar="FILE", help="write the report as a page")
    add("--json", type=_new_file, metavar="FILE", help="write the report as JSON")
    add("--quiet", "-q", action="store_true", help="show no progress")
    return top


def _count(text: str) -> int:
    """4096, 4,096, 4_096, 4k or 1m."""
    match = re.fullmatch(r"(\d{1,9}|\d{1,3}(?:[,_]\d{3}){1,2})\s*([km]?)", text.strip().lower())
    if not match or not (count := int(re.sub("[,_]", "", match[1]))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999,999,999")
    return count * {"": 1, "k": 2**10, "m": 2**20}[match[2]]


def _dtype(text: str) -> torch.dtype:
    if (name := text.strip().lower().removeprefix("torch.")) not in DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not known. Use bf16, fp16 or fp32")
    return DTYPES[name]


def _half_dtype(text: str) -> torch.dtype:
    if (dtype := _dtype(text)) is torch.float32:
        raise argparse.ArgumentTypeError(f"{text!r} is no autocast type. Use bf16 or fp16, or leave it out")
    return dtype


def _optimizer(text: str) -> str:
    name = text.strip().lower().replace("_", "-")
    if (name := _OPTIMIZER_ALIASES.get(name, name)) not in OPTIMIZERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not known. Use one of {', '.join(OPTIMIZERS)}")
    return name


def _budget(text: str) -> Budget:
    if re.fullmatch(r"\s*\d{1,4}\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} has no unit. Write, say, {text.strip()}GiB")
    try:
        budget = parse_budget(text, allow_auto=True)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("budget=")) from None
    return Budget() if budget.auto else budget  # What the device has left is the default here.


def _size(text: str) -> int:
    try:
        size = _budget(text).nbytes
    except argparse.ArgumentTypeError:
        size = None
    if size is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size above zero with a unit, such as 24GiB")
    return size


def _offload(text: str) -> int:
    return 0 if text.strip() == "0" else _size(text)


def _new_file(text: str) -> Path:
    """Checked now, so that a long wait does not end in a typo."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder. Give the name of a file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder of {text!r} does not exist. Create it first")
    return path
