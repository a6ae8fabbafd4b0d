"""One compiled call as it runs: stands in for the blocks, and picks how each runs when Python calls it.

Python calls a block only if Dynamo has not traced its caller. The block then gets a graph of its own if
Dynamo can trace all of it. If not, it runs uncompiled, since pieces would each hold their inputs, and so take
more memory than checkpointing does.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch

from ..eager import dispatch, zero
from ..eager.invocation import find
from ..eager.policy import Policy
from ..integrations import huggingface
from ..joint import leaves, ops
from ..lasting import WhileNeeded
from ..segments import dynamo
from ..segments.blocks import Block, Standing
from ..segments.failures import Failure
from ..segments.stand_ins import StandIn
from ..step import Tracing
from . import uncompiled
from .deferral import Deferral
from .frames import BlockFrames, Traced, name_of_frame
from .step import Step, current

LOOPING = 3
"""Calls in one step, from which a lone block counts as one of many."""


class Cause(enum.Enum):
    """Why a kind of block is not compiled."""

    BROKEN = "Dynamo cannot trace it whole"
    TOO_LONG = "its trace would take minutes to compile"


class Blocks:
    """Those of one compiled function, with what its calls have shown of them."""

    def __init__(self, blocks: Sequence[Block], frames: BlockFrames) -> None:
        self.by_site = {(id(block.module()), block.method): block for block in blocks}
        self.frames = frames
        self.causes: dict[object, Cause] = {}
        self.looping: set[Block] = set()
        self.deferral = Deferral()
        named = Counter(block.kind for block in blocks if block.standing is Standing.NAMED)
        self.named, self.equal = named.total(), min(named.values(), default=0)

    def renewed(self, blocks: Sequence[Block]) -> Blocks:
        """Once they have been looked for again."""
        found = Blocks(blocks, self.frames)
        found.causes, found.looping, found.deferral = self.causes, self.looping, self.deferral
        return found


class Forward:
    """What the backend and the stand-ins need to know of the call that they are in."""

    def __init__(
        self, step: Step, blocks: Blocks, layers: huggingface.Layers, is_module: bool, cleanup: ExitStack
    ) -> None:
        """`cleanup` is closed as the call ends."""
        self.step, self.blocks, self.layers, self.is_module = step, blocks, layers, is_module
        self.entered: Block | None = None
        """The block whose own frame is running."""
        self.has_counter = False
        """A frame has been compiled in two calls in a row, for the same sizes."""
        self.number = 0
        self.is_outermost = step.forward is None
        self.traces_only_blocks = self.is_outermost and step.tracing is Tracing.BLOCKS
        self.is_sizing = False
        """A block is being traced only to learn what it takes uncompiled."""
        self._cleanup = cleanup
        self._stand_ins: dict[Block, _BlockMethod] = {}

    @property
    def has_blocks_apart(self) -> bool:
        return self.is_outermost and self.step.tracing in (Tracing.BLOCKS, Tracing.APART)

    def stand_in(self) -> None:
        """A model that is one graph is left as it is."""
        if self._stand_ins:
            return
        for block in self.blocks.by_site.values():
            if (module := block.module()) is not None:
                site = id(module), block.method
                stand_in = _BlockMethod.install(
                    module, block.method, self._cleanup, site=site, ends_graph=False
                )
                self._stand_ins[block] = stand_in
        self._end_graphs()

    def cut_blocks_out_if_broken(self, abandoned: set[CodeType]) -> None:
        """If the model's own forward has a graph break, each frame on the way there would trace all blocks.

        A break after the model is no reason: the graph before it may hold the loss, and tile the logits.
        """
        step = self.step
        if not (self.is_outermost and step.may_cut_blocks_out and step.tracing is Tracing.USUAL):
            return
        if self.layers.forwards() & abandoned:
            step.tracing, step.run.outside.is_model_broken = Tracing.APART, True
            self._end_graphs()

    def bring_layers_into_sight(self) -> tuple[set[Callable[..., Any]], bool]:
        return self.layers.bring_into_sight(bool(self.step.run.budget), self._cleanup, _is_in_a_step)

    def frame_for(self, block: Block, is_dynamo_on: bool) -> Callable[..., Any] | None:
        """None if it is to run uncompiled."""
        step, frames, cause = self.step, self.blocks.frames, self.blocks.causes.get(block.kind)
        step.segments.block_calls[block] += 1
        if step.segments.block_calls[block] >= LOOPING:
            self.blocks.looping.add(block)
        is_lone = block.standing in (Standing.LONE, Standing.OUTER) and block not in self.blocks.looping
        if is_lone and block.standing is Standing.OUTER:
            return _plainly
        if self.has_blocks_apart and block.standing is Standing.STACKED and not cause:
            return partial(self._run_apart, block)
        if not is_dynamo_on or block.standing is Standing.UNTRACEABLE:
            return None
        if is_lone:
            return frames.lone(block)
        is_in_pieces = (
            step.tracing is Tracing.PIECES and cause is Cause.BROKEN and not _is_checkpointed(block)
        )
        if is_in_pieces or step.tracing is Tracing.EVERYTHING or not step.run.budget:
            return frames.in_pieces(block)
        return None if cause else frames.whole(block)

    @dispatch.runs_uncompiled
    def _run_apart(self, block: Block, *call: Any) -> Any:
        frame = self.blocks.frames.apart(block)
        if (result := frame.serve(*call)) is not Traced.NOT_WHOLE:
            return result

        def peak_of() -> int | None:
            self.is_sizing = True
            try:
                return frame.peak_of(*call)
            finally:
                self.is_sizing = False

        _, args, kwargs = call
        if self.blocks.deferral.puts_off(
            self.step, block.kind, self.number, [*args, *kwargs.values()], peak_of
        ):
            self.step.segments.has_put_off = True
            return Traced.NOT_YET
        if block.kind in self.blocks.causes:
            return Traced.NOT_WHOLE
        sizes = {self.step.sizes[place] for place in self.step.history.varying if frame.may_be_marked}
        tensors = find(torch.Tensor, leaves((args, kwargs)))
        with dynamo.varying([(x, dim) for x in tensors for dim in range(x.dim()) if x.size(dim) in sizes]):
            return frame.compile(*call)

    def note_not_whole(self, block: Block) -> None:
        self.blocks.causes.setdefault(block.kind, Cause.BROKEN)

    def note_uncompiled(self, block: Block) -> None:
        step, cause = self.step, self.blocks.causes.get(block.kind)
        if step.tracing is Tracing.OFF:
            step.segments.uncompiled["everything"] = step.run.why_uncompiled
        elif cause or block.standing is Standing.UNTRACEABLE:
            why = (cause or Cause.BROKEN).value
            step.segments.uncompiled[type(block.module()).__name__] = why
        if cause and step.tracing is not Tracing.OFF:
            step.segments.broken.append(len(step.segments.calls) - 1)
            step.segments.could_run_in_pieces |= cause is Cause.BROKEN and not _is_checkpointed(block)

    def is_too_long(self, counts: Counter[str], open_calls: list[str]) -> bool:
        """Counts one more node for the block that is being traced."""
        sites = ((call, self.blocks.by_site.get((dynamo.id_in(call) or 0, "forward"))) for call in open_calls)
        stacked = ((call, block) for call, block in sites if block and block.standing is Standing.STACKED)
        call, block = next(stacked, ("", self.entered))
        if not block or block.standing is not Standing.STACKED or self.step.tracing is Tracing.EVERYTHING:
            return False
        counts[call] += 1
        if counts[call] != block.most_nodes:
            return False
        self.blocks.causes[block.kind] = Cause.TOO_LONG
        cause = "its trace is so long that it would take minutes to compile, as when a scan is unrolled"
        self.step.failures.append(Failure(block.name, cause))
        self._end_graphs()
        return True

    def _end_graphs(self) -> None:
        for block, stand_in in self._stand_ins.items():
            is_too_long = self.blocks.causes.get(block.kind) is Cause.TOO_LONG
            is_left_out = is_too_long and self.step.tracing is not Tracing.EVERYTHING
            is_cut_out = block.standing is Standing.STACKED and self.has_blocks_apart
            if block.standing is Standing.NAMED or is_left_out or is_cut_out:
                stand_in.set(ends_graph=True)


class _BlockMethod(StandIn):
    site: tuple[int, str]
    ends_graph: bool
    """Dynamo guards on it."""

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _apart(self, args, kwargs) if self.ends_graph else self.original(*args, **kwargs)
        # Dynamo would compile any helper that is not marked, and a block's frame only from here.
        call = _begin_call(self.site, not dynamo.is_off())
        if call is None:
            return self.original(*args, **kwargs)
        if call.frame:
            result = None
            try:
                result = call.frame(self.original, args, kwargs)
            finally:
                call.leave_frame(result, args, kwargs)
            if result is not Traced.NOT_WHOLE and result is not Traced.NOT_YET:
                return result
        return call.run_uncompiled(self.original, args, kwargs)


@partial(torch.compiler.disable, recursive=False)
def _apart(method: _BlockMethod, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Breaks the graph. It is slow to call, so eager code does without it."""
    return method(*args, **kwargs)


@dynamo.never_a_frame
def _plainly(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return method(*args, **kwargs)


class _BlockCall:
    """One call of a block from Python. Its `frame` is None if it is to run uncompiled."""

    def __init__(self, forward: Forward, block: Block, is_dynamo_on: bool) -> None:
        self.forward, self.step, self.block = forward, forward.step, block
        self.frame = forward.frame_for(block, is_dynamo_on)
        self._before = len(self.step.recording.events), self.step.held
        self._outer = forward.entered
        if self.frame:
            forward.entered = block

    @dispatch.runs_uncompiled
    def leave_frame(self, result: Any, *arguments: Any) -> None:
        step, (first_event, held) = self.step, self._before
        self.forward.entered = self._outer
        if result is Traced.NOT_WHOLE:
            self.forward.note_not_whole(self.block)
        elif step.is_watched and self.frame is not _plainly and len(step.recording.events) > first_event + 1:
            handed_on = step.recording.made_since(first_event, (result, arguments))
            step.segments.held_by_pieces += max(step.held - held - handed_on, 0)

    @dispatch.runs_uncompiled
    def run_uncompiled(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        step, block = self.step, self.block
        if not uncompiled.can_repeat(step):
            return method(*args, **kwargs)
        module, run = block.module(), partial(method, *args, **kwargs)
        assert module is not None
        policy = policy_for(_is_checkpointed(block))
        result = uncompiled.run_block(step, block.kind, policy, module, run, [*args, *kwargs.values()])
        self.forward.note_uncompiled(block)
        return result


@dispatch.runs_uncompiled
def _begin_call(site: tuple[int, str], is_dynamo_on: bool) -> _BlockCall | None:
    step = current.get()
    if step is None or step.forward is None or step.is_in_block:
        return None
    block = step.forward.blocks.by_site.get(site)
    return _BlockCall(step.forward, block, is_dynamo_on) if block else None


def policy_for(is_checkpointed: bool) -> Policy | None:
    """Unless the user has asked for repeats, an operator that is not known to be pure runs only once."""
    return None if is_checkpointed else _keep_what_may_have_state


def _keep_what_may_have_state(op: Any, /, *args: Any, **kwargs: Any) -> bool:
    if op.namespace == huggingface.NAMESPACE:  # The Function around it is only torch.library's.
        return False
    is_pure = op.namespace == "aten" or ops.known_name(op)
    if not is_pure or not dispatch.inside_custom_function():
        return not is_pure
    # ZeRO-3 makes each linear layer a custom Function of its own.
    return all(zero.parameter_behind(tensor) is None for tensor in find(torch.Tensor, args))


def _is_checkpointed(block: Block) -> bool:
    return huggingface.is_checkpointed(block.module())


def _is_in_a_step() -> bool:
    return current.get() is not None


@dispatch.runs_uncompiled
def note_break() -> None:
    """Before a model runs that is not one graph."""
    if (step := current.get()) and step.forward and step.run.budget:
        step.forward.stand_in()


def note_switch() -> None:
    """After Transformers' checkpointing has been turned on or off."""
    if (step := current.get()) and step.forward:
        step.forward.bring_layers_into_sight()


@WhileNeeded
@contextmanager
def tracing_within_bounds() -> Iterator[None]:
    with dynamo.counting_nodes(_is_too_long), dynamo.around_frames(_after_frame, _goes_on):
        yield


def _is_too_long(counts: Counter[str], open_calls: list[str]) -> bool:
    step = current.get()
    return bool(step and step.forward and step.run.budget and step.forward.is_too_long(counts, open_calls))


def _after_frame(abandoned: set[CodeType]) -> None:
    if (step := current.get()) and step.forward:
        step.forward.cut_blocks_out_if_broken(abandoned)


def _goes_on(code: CodeType, error: Exception) -> bool:
    if step := current.get():
        step.failures.append(
            Failure.of(name_of_frame(code, step.forward.entered if step.forward else None), error)
        )
    return step is not None
