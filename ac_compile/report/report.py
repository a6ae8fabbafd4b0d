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

    The model and its inputs may be on the meta device. `device` is "cpu", "cuda", or a GPU that need
    not be here, such as "h100". A budget that cannot be met gives the lowest plan, and `fits` is False.

    lora: a rank. The model counts as frozen, with adapters on `lora_targets`, or as for `quantize`.
    quantize: "nf4" or "int8", for all linear layers but the head.
    gpus: with `strategy` "fsdp" or "ddp". The figures are for one of them.
    accumulate: micro-steps for each update. With several, the earlier ones' gradients are held.
    optimizer_in_backward: each gradient is applied and dropped as soon as it exists.
    offload: as for `compile`.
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
    """Where one training step's memory goes. Sizes are in bytes. It prints, and shows in a notebook."""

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
