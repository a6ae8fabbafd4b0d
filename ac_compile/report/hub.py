"""A Transformers model and a batch for it, from its config alone: both are on the meta device."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .capture import Example
from .config_limits import PastLimit, building_within_limits
from .configs import USE_A_FUNCTION, one_line, quantization_of, read_config
from .subject import Subject, Wanted

LONGEST_DEFAULT_SEQ = 2048  # A config may allow 128K, which few mean to train at.
MOST_TOKENS = 2**24
"""In a step. That is some thirty times what a GPU has held."""
# For a config that names no head, the first task that its model has is taken.
TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "IMAGE_CLASSIFICATION",
         "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION")  # fmt: skip


class LossOf(nn.Module):
    """A step returns only the loss: logits that are returned too stay in memory, with a gradient of zeros."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._orig_mod = model  # As torch.compile names it, so that tensors keep the model's own paths.

    def forward(self, **batch: torch.Tensor) -> torch.Tensor:
        return self._orig_mod(**batch, return_dict=True).loss


def from_transformers(spec: str, wanted: Wanted) -> Subject:
    batch = wanted.batch or 1
    _check_tokens(batch, wanted.seq or 1)
    config = read_config(os.path.expanduser(spec))
    import transformers

    task, kind = _task_of(transformers, config)
    dtype = wanted.dtype or getattr(config, "dtype", None) or torch.float32
    quantization, caveats = quantization_of(config)
    config.use_cache = config.get_text_config().use_cache = False
    try:
        with torch.device("meta"), building_within_limits(config.to_dict()):
            model = kind._from_config(config, dtype=dtype).train()
    except PastLimit as error:
        raise ValueError(f"{kind.__name__} cannot be built from {spec!r}: {error}") from None
    except Exception as error:
        raise ValueError(f"{kind.__name__} cannot be built from {spec!r}: {one_line(error)}") from error
    inputs, size = (
        _images(config, batch, wanted, dtype)
        if task == "IMAGE_CLASSIFICATION"
        else _text(config, task, batch, wanted)
    )
    step, words = (
        Example.of(LossOf(model), (), inputs),
        (f"{batch} x {size}", str(dtype).removeprefix("torch.")),
    )
    notes = *_notes(config, wanted), *caveats
    return Subject(step, kind.__name__, words, batch, notes, _positions(config), quantization, loss_only=True)


def _check_tokens(batch: int, seq: int) -> None:
    if batch * seq > MOST_TOKENS:
        raise ValueError(
            f"A batch of {batch:,} x {seq:,} tokens is more than the {MOST_TOKENS:,} that can be "
            "planned for one GPU. Give a smaller --batch or --seq."
        )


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
    raise ValueError(f"No batch can be made up for {named or type(config).__name__}. {USE_A_FUNCTION}")


def _listed(kinds: Any) -> tuple[Any, ...]:
    return kinds if isinstance(kinds, tuple) else (kinds,)


def _text(config: Any, task: str, batch: int, wanted: Wanted) -> tuple[dict[str, torch.Tensor], str]:
    seq = wanted.seq or min(_positions(config) or LONGEST_DEFAULT_SEQ, LONGEST_DEFAULT_SEQ)
    _check_tokens(batch, seq)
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
    if wanted.seq and (positions := _positions(config)) and wanted.seq > positions:
        yield f"--seq {wanted.seq} is more than the {positions} positions in the config"
    if config.get_text_config() is not config and not config.is_encoder_decoder:
        yield (
            "the batch is text alone, so the encoders of images and sound have their weights and optimizer "
            "state counted, but not their activations or gradients. For those, plan a function that "
            "returns the model and a real batch"
        )
