"""Decides, before a step runs, whether all that lies outside its blocks can be left to eager code.

Dynamo then sees one block of each kind and nothing else, so depth, DDP and a trainer's Python add no wait.
But an eager loss head cannot be tiled, and once Python has begun it is too late to trace it. So this is tried
only for a model of tokens that declares its own blocks, and only if a generous estimate fits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ..integrations import huggingface
from ..segments.blocks import stacked_in
from ..step import Limit, Tracing
from ..watch import Footprint, Recording
from .deferral import WARM_UP
from .inputs import Tokens

LEAST_BLOCKS = 4
HEAD_COPIES = 6
"""Of the logits, in float32. Cross entropy holds three, and other losses hold more."""
BLOCK_WIDTHS = 16
"""Tensors the size of its input that a block's backward is allowed. A Llama's lowest plan takes 14."""
MASK_BYTES = 5  # A boolean one, and the float one that attention makes of it.
MEASURED_MARGIN = 1.25
LARGE_HEAD = 0.25
"""Of the bytes that the blocks make. Beyond it, fusing and tiling the head is worth tracing everything."""


@dataclass(frozen=True)
class _Widths:
    """Of some models. `hidden` and `logits` are bytes for each token."""

    blocks: int
    hidden: int
    logits: int
    trained_share: float
    """Of the trained parameters' bytes, the part that is in blocks."""

    @classmethod
    def of(cls, roots: Sequence[nn.Module]) -> _Widths | None:
        blocks = stacked_in(roots)
        inside = {module for block in blocks for module in block.modules()}
        outside = [[module for module in root.modules() if module not in inside] for root in roots]
        tables = [module for modules in outside for module in modules if isinstance(module, nn.Embedding)]
        if len(blocks) < LEAST_BLOCKS or not tables:
            return None
        hidden = max(table.embedding_dim * table.weight.element_size() for table in tables)
        logits = sum(max(getattr(module, "out_features", 0) for module in modules) for modules in outside)
        share = _trained_bytes(blocks) / max(_trained_bytes(roots), 1)
        return cls(len(blocks), hidden, 4 * logits, share)


def _trained_bytes(modules: Sequence[nn.Module]) -> int:
    parameters = {parameter for module in modules for parameter in module.parameters()}
    return sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)


class Outside:
    """For one run. Each step that is run in this way replaces some of the estimate with what it took."""

    def __init__(self) -> None:
        self._generation = 0
        self._widths: _Widths | None = None
        self._measured: float | None = None
        self._steps = 0
        self._has_large_head = False
        self.is_ruled_out = False
        self.is_model_broken = False
        """Its own forward has a graph break."""

    def look_at(self, roots: Sequence[nn.Module], generation: int) -> None:
        if generation != self._generation:
            self._generation = generation
            self._layers = huggingface.Layers([module for root in roots for module in root.modules()])
            self._widths = _Widths.of(roots) if self._layers.can_be_checkpointed else None

    def tracing_for(self, tokens: Tokens, gradients: int, limit: Limit) -> Tracing:
        """The one that traces least, and should fit. `APART` is for a model that is not one graph anyway."""
        widths = self._widths
        if widths is None or not tokens.count or limit.known is None or self.is_ruled_out:
            return Tracing.USUAL
        if (
            self._layers.fill_a_cache()
        ):  # Each would read its own place in it, and so need a graph of its own.
            return Tracing.USUAL
        inputs = widths.blocks * (tokens.count * widths.hidden + 2 * tokens.other_bytes)
        # The backward frees each block's input as it adds that block's gradients.
        of_blocks = int(gradients * widths.trained_share * (1 - 1 / widths.blocks))
        held = max(inputs, of_blocks) + gradients - of_blocks
        in_a_block = tokens.count * (BLOCK_WIDTHS * widths.hidden + MASK_BYTES * tokens.length)
        if limit.is_below(held + in_a_block):
            return Tracing.USUAL
        highest = max(self.head_bytes(tokens), in_a_block + self.returned_bytes(tokens))
        is_worth_compiling = self._has_large_head and self._steps >= WARM_UP
        return Tracing.APART if is_worth_compiling or limit.is_below(held + highest) else Tracing.BLOCKS

    def head_bytes(self, tokens: Tokens) -> int:
        assert self._widths is not None
        each = (
            HEAD_COPIES * self._widths.logits if self._measured is None else MEASURED_MARGIN * self._measured
        )
        return int(tokens.count * (each + tokens.length))

    def bytes_if_all_kept(self, tokens: Tokens, block: int) -> int:
        assert self._widths is not None
        return self._widths.blocks * block + self.head_bytes(tokens)

    def returned_bytes(self, tokens: Tokens) -> int:
        """The logits, which the caller may hold throughout the backward."""
        assert self._widths is not None
        return min(tokens.count * self._widths.logits, self.head_bytes(tokens))

    def learn(self, tokens: Tokens, recording: Recording, footprint: Footprint) -> None:
        """Buffers of a fixed size count for less in a larger step, so the least for each token is kept."""
        each = footprint.outside_segments() / tokens.count
        self._measured = min(each, self._measured or each)
        self._steps += 1
        inside = {at for place in footprint.places for at in range(place.start, place.stop)}
        made = [0, 0]
        for at, event in enumerate(recording.events):
            if event.kind == "operator" and (event.flows or event.parameters):
                made[at in inside] += sum(nbytes for _, nbytes, _ in event.moments)
        if self._steps == 1 and made[True]:
            self._has_large_head = made[False] > LARGE_HEAD * made[True]
