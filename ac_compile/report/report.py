"""explain, and the report that it returns."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..budget import BudgetLike, parse_budget, parse_offload
from ..cost.hardware import find_hardware
from .adapters import Tuning, adapted
from .capture import Example
from .data import as_data
from .holdings import Parallel
from .page import as_page
from .study import Question, Study, study
from .subject import titled
from .text import as_text


def explain(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: BudgetLike = None,
    device: str | torch.device | None = None,
    lora: int | None = None,
    lora_targets: str | Sequence[str] | None = None,
    quantize: str | None = None,
    gpus: int = 1,
    strategy: str = "fsdp",
    accumulate: int = 1,
    optimizer_in_backward: bool = False,
    offload: int | str | None = None,
) -> Report:
    """Plans `model(*args, **kwargs)` and its backward as `compile` would, without running them.

    It follows the model's training mode and any `torch.autocast` around the call, and changes nothing.

    Args:
        model: A module or a function. It may be on the meta device.
        args: Its positional arguments, or one tensor.
        kwargs: Its keyword arguments.
        budget: As for `compile`, but not `"auto"`. If it cannot be met, the report's `fits` is false.
        device: `"cpu"`, `"cuda"`, or a GPU that need not be there, such as `"h100"`. By default, the model's.
        lora: A rank. The model counts as frozen, with float32 adapters.
        lora_targets: Ends of the names of the layers to adapt. By default, all linear layers but the head.
        quantize: `"nf4"` or `"int8"`, for all linear layers but the head.
        gpus: How many. The figures are for one of them.
        strategy: `"fsdp"` or `"ddp"`.
        accumulate: Micro-steps for each update.
        optimizer_in_backward: Whether each gradient is applied and dropped as soon as it exists.
        offload: As for `compile`.

    Returns:
        A `Report`. It counts no optimizer state, which the command does.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: If the model fails on these inputs, has no backward, or cannot be traced without data.

    Example:
        >>> report = ac_compile.explain(torch.nn.Linear(8, 8), torch.randn(4, 8), device="h100")
        >>> report.fits
        True
    """
    step, limit = Example.of(model, args, kwargs), parse_budget(budget)
    tuning, parallel = (
        Tuning.of(lora, lora_targets, quantize),
        Parallel.of(gpus, strategy, accumulate, optimizer_in_backward),
    )
    batch, seq = (None, None) if (tokens := step.tokens()) is None else tokens.shape
    question = Question(
        limit,
        find_hardware(device, step.device()),
        parallel,
        batch=batch,
        seq=seq,
        offload=parse_offload(offload),
    )
    found = study(adapted(step, tuning), question)
    plan = replace(found.plan, notes=(*found.plan.notes, *tuning.notes(step)))
    return Report(replace(found, plan=plan), titled(step.name, *tuning.words(), *parallel.words()))


class Report:
    """Where one training step's memory goes. Sizes are in bytes. It prints, and shows in a notebook.

    Attributes:
        plan: The `Plan`.
        peak: The plan's.
        budget: The plan's, or `None`.
        fits: Whether the peak is within the budget.
        floor: The lowest peak found.
        host: The host memory that offload takes.
        weights: Parameters and buffers.
        gradients: All that the step leaves.
        activations: The peak, less the gradients that exist by then.
        curve: `(peak, slowdown)` pairs, from the fastest plan to the lowest.
        rivals: `(name, peak, slowdown, fits)` for each way to checkpoint, with ours last.
        longest_seq: The most tokens in a sample that fit, or `None`.
    """

    def __init__(self, found: Study, title: str) -> None:
        self._study, self._title = found, title
        self.plan, self.peak, self.budget = found.plan, found.plan.peak, found.plan.budget
        self.fits, self.floor, self.host = found.fits, found.floor, found.traffic.host
        self.weights, self.gradients, self.activations = (
            found.held.weights,
            found.gradients,
            found.activations,
        )
        self.curve, self.rivals, self.longest_seq = found.curve, found.rivals, found.longest_seq

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs nothing else."""
        Path(path).expanduser().write_text(as_page(self._study, self._title), encoding="utf-8")

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """Writes the figures as JSON."""
        text = json.dumps(as_data(self._study, self._title), indent=1)
        Path(path).expanduser().write_text(text + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(self._study, self._title)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        return (
            '<iframe title="Memory plan" sandbox="allow-scripts" style="width:100%;height:52rem;border:0" '
            f'srcdoc="{html.escape(as_page(self._study, self._title))}"></iframe>'
        )
