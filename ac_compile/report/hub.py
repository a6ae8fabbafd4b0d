"""A Transformers model and a batch for it, from its config alone: both are on the meta device."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .capture import Example
from .subject import Subject, Wanted

LONGEST_DEFAULT_SEQ = 2048  # A config may allow 128K, which few mean to train at.
# For a config that names no head, the first task that its model has is taken.
TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION", "SEQUENCE_CLASSIFICATION",
         "TOKEN_CLASSIFICATION")  # fmt: skip
_USE_A_FUNCTION = "Write a function that returns the model and its inputs, and pass package.module:function."


class LossOf(nn.Module):
    """A step returns only the loss: logits that are returned too stay in memory, with a gradient of zeros."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._orig_mod = model  # As torch.compile names it, so that tensors keep the model's own paths.

    def forward(self, **batch: torch.Tensor) -> torch.Tensor:
        return self._orig_mod(**batch, return_dict=True).loss


def from_transformers(spec: str, wanted: Wanted) -> Subject:
    place = os.path.expanduser(spec)
    _check_place(place)
    try:
        import transformers
    except ImportError:
        raise ValueError(
            f"Planning {spec!r} needs the transformers package. Run: pip install 'transformers>=5'"
        ) from None
    config = _read_config(transformers, place)
    task, kind = _task_of(transformers, config)
    dtype = wanted.dtype or getattr(config, "dtype", None) or torch.float32
    batch = wanted.batch or 1
    config.use_cache = config.get_text_config().use_cache = False
    try:
        with torch.device("meta"):
            model = kind._from_config(config, dtype=dtype).train()
    except Exception as error:
        raise ValueError(f"{kind.__name__} cannot be built from {spec!r}: {_one_line(error)}") from error
    inputs, size = (
        _images(config, batch, wanted, dtype) if "IMAGE" in task else _text(config, task, batch, wanted)
    )
    title = f"{kind.__name__} ({batch} x {size}, {str(dtype).removeprefix('torch.')})"
    return Subject(Example.of(LossOf(model), (), inputs), title, batch, tuple(_notes(config, wanted)))


def _check_place(place: str) -> None:
    if os.path.isdir(place) and not os.path.isfile(os.path.join(place, "config.json")):
        raise ValueError(
            f"The folder {place!r} has no config.json. Give a model's folder, or its config file."
        )
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", place) and not place.endswith((".json", ".py"))
    if not is_name and not os.path.exists(place):
        raise ValueError(
            f"{place!r} does not exist. Give a Transformers name such as org/model, a folder, a config file, "
            "or package.module:function."
        )
    if place.endswith(".py"):
        raise ValueError(f"{place!r} names no function. Write {place}:function.")


def _read_config(transformers: Any, place: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            cause, remedy = "it needs code of its own, which is not run here.", _USE_A_FUNCTION
        elif os.path.exists(place):
            cause, remedy = _one_line(error), "Give the config.json that Transformers saved."
        else:
            cause, remedy = (
                _one_line(error),
                "Check the name, log in if the model is gated, or give a config file.",
            )
        raise ValueError(f"Cannot read the config of {place!r}: {cause} {remedy}") from error


def _task_of(transformers: Any, config: Any) -> tuple[str, Any]:
    mappings = {task: getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in TASKS}
    offered = [
        (task, kind)
        for task, mapping in mappings.items()
        if type(config) in mapping
        for kind in _listed(mapping[type(config)])
    ]
    named = (config.architectures or [""])[0]
    for task, kind in offered:
        if kind.__name__ == named:
            return task, kind
    has_no_head = not named or named.endswith(("Model", "ForPreTraining"))
    reads_text_or_images = [(t, k) for t, k in offered if k.main_input_name in ("input_ids", "pixel_values")]
    if has_no_head and reads_text_or_images:
        return reads_text_or_images[0]
    raise ValueError(f"No batch can be made up for {named or type(config).__name__}. {_USE_A_FUNCTION}")


def _listed(kinds: Any) -> tuple[Any, ...]:
    return kinds if isinstance(kinds, tuple) else (kinds,)


def _text(config: Any, task: str, batch: int, wanted: Wanted) -> tuple[dict[str, torch.Tensor], str]:
    seq = wanted.seq or min(_positions(config) or LONGEST_DEFAULT_SEQ, LONGEST_DEFAULT_SEQ)
    labels = (batch,) if task == "SEQUENCE_CLASSIFICATION" else (batch, seq)
    return {"input_ids": _integers(batch, seq), "labels": _integers(*labels)}, f"{seq} tokens"


def _images(
    config: Any, batch: int, wanted: Wanted, dtype: torch.dtype
) -> tuple[dict[str, torch.Tensor], str]:
    if wanted.seq:
        raise ValueError(f"--seq {wanted.seq} means nothing to a model of images. Leave it out.")
    side = getattr(config, "image_size", 224)
    height, width = (side, side) if isinstance(side, int) else side
    pixels = torch.empty(batch, getattr(config, "num_channels", 3), height, width, dtype=dtype, device="meta")
    return {"pixel_values": pixels, "labels": _integers(batch)}, f"{height} x {width} pixels"


def _integers(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.long, device="meta")


def _positions(config: Any) -> int | None:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _notes(config: Any, wanted: Wanted) -> Iterator[str]:
    yield "the step returns only its loss, as with ac_compile.compile(model, budget, loss_only=True)"
    if wanted.seq and (positions := _positions(config)) and wanted.seq > positions:
        yield f"--seq {wanted.seq} is more than the {positions} positions in the config"
    if getattr(config, "quantization_config", None):
        yield "the config's quantization is ignored: every weight is trained, at full size"


def _one_line(error: Exception) -> str:
    """Transformers' messages run to paragraphs, of which the first sentence has the cause."""
    words = " ".join(str(error).split()) or type(error).__name__
    return re.split(r"(?<=\.) (?=[A-Z])", words)[0].rstrip(".") + "."
