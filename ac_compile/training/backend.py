"""What becomes of each graph that Dynamo captures under `compile`."""

from __future__ import annotations

import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, fx

from ..eager import dispatch, tensors
from ..eager.foreign import is_foreign
from ..graph import Setup, is_last_recompile
from ..inductor import calling
from ..integrations import huggingface, masks
from ..joint import aot, leaves
from ..lasting import WhileNeeded
from ..segments import Kept, cutting, dynamo, example_of
from ..segments.blocks import traced_stacks
from ..segments.graphs import Role
from ..segments.outputs import returns_loss
from ..segments.uncompiled import UncompiledGraph
from ..watch import parallel
from .forward import Forward
from .frames import Sized, name_of_frame, role_of
from .pieces import Pieces
from .step import Step, current
from .traced import TracedGraph

MOST_IN_A_ROW, MOST_IN_A_ROW_IF_DYNAMIC = 4, 5
"""Calls in which a frame is compiled to the same graph. Its guards are then on a counter, not sizes."""


class _Compilation(NamedTuple):
    graph: int
    sizes: int
    """Both are hashes."""
    call: int
    in_a_row: int
    """The calls that gave this graph."""


_last_compiled: weakref.WeakKeyDictionary[types.CodeType, _Compilation] = weakref.WeakKeyDictionary()


def compile_for_steps(
    module: fx.GraphModule, inputs: Sequence[Any], setup: Setup, has_budget: bool
) -> Callable[..., Any]:
    step = current.get()
    forward = step.forward if step else None
    if step and has_budget:
        step.has_garbage = True
    if dispatch.inside_custom_function():
        dynamo.leave_custom_forward()
        return module.forward  # It is hand-written to be lean, and is measured with its backward.
    if forward and forward.is_sizing:
        return partial(_report_peak, UncompiledGraph.of_one(Kept(module, inputs), is_block=True).known_peak())
    huggingface.leave_masks_to_eager_code(module)
    if not (forward and forward.traces_only_blocks):  # There, eager code has seen whether a mask is needed.
        masks.drop_needless_masks(module, inputs)
    if forward and has_budget:
        huggingface.permit_custom_repeats(module, set(map(type, forward.layers.checkpointed())))
    # A cached loss runs its forward again outside our call, with gradients, and needs the same draws.
    outputs = map(example_of, leaves(module.graph.output_node().args))
    has_gradient = any(getattr(value, "requires_grad", False) for value in outputs)
    with nullcontext() if has_gradient else calling.eager_draws():
        kept = Kept(module, inputs)
        if step and step.run.derivatives.are_expected and len(sections := _at_interior_outputs(kept)) > 1:
            name = name_of_frame(kept.code, forward.entered if forward else None)
            piece = partial(TracedGraph, setup=setup, has_budget=has_budget, role=Role.OTHER, name=name)
            return Pieces(kept, sections, piece)
        return _traced(kept, step, setup, has_budget)


def _at_interior_outputs(kept: Kept) -> list[cutting.Section]:
    """Once the whole call has returned its loss, no gradient is taken with respect to the rest."""
    is_over = role_of(kept.code) is Role.MODEL and kept.ends_frame and returns_loss(kept)
    nodes = {kept.outputs[place] for place in kept.interior}
    return cutting.cut_after(kept.module, nodes) if nodes and not is_over else []


def _traced(kept: Kept, step: Step | None, setup: Setup, has_budget: bool) -> TracedGraph:
    forward = step.forward if step else None
    if step and has_budget:
        _spare_copies(step, kept)
    name = name_of_frame(kept.code, forward.entered if forward else None)
    if forward and not (forward.has_blocks_apart and role_of(kept.code) is Role.BLOCK):
        _stop_endless_recompiles(kept, forward, name)
    return TracedGraph(kept, setup, has_budget, role_of(kept.code), name)


def _spare_copies(step: Step, kept: Kept) -> None:
    """Or each block would hold a copy of the mask that they all read."""
    is_block = role_of(kept.code) is Role.BLOCK
    given = kept.module.graph.find_nodes(op="placeholder")
    for node, value in zip(given, kept.real_inputs or (), strict=True):
        is_plain = isinstance(value, Tensor) and tensors.is_plain(value) and not is_foreign(value)
        if is_plain and not value.requires_grad and (is_block or step.recording.has_made(value)):
            aot.mark_input(node, aot.Safety.SEALED)
    cutting.seal_frozen_weights(kept.module)


def _report_peak(peak: int | None, *_: object) -> NoReturn:
    raise Sized(peak)


def _prepare_whole(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether DDP may split it. Its cuts fall inside blocks, where each would hold a wide tensor."""
    if not (step := current.get()):
        return True
    if step.forward and step.forward.has_blocks_apart and step.forward.entered:
        return False
    masks.drop_needless_masks(module, inputs)
    if step.run.derivatives.are_expected:
        return False
    return not (step.run.budget and cutting.sections_of(module, traced_stacks()))


seeing_whole_graphs = WhileNeeded(partial(parallel.before_splitting, _prepare_whole))
"""A mask is made in the first of DDP's parts, and read in all of them."""


def _stop_endless_recompiles(kept: Kept, forward: Forward, name: str) -> None:
    """Out of recompiles, Dynamo stops compiling what the frame calls too. A function may be mere glue."""
    if forward.is_module:
        if is_last_recompile():
            _warn(kept, name, "any call that its graphs do not serve will run uncompiled, within the budget")
        return
    graph, sizes = hash(kept.module.code), hash(str([getattr(value, "shape", ()) for value in kept.inputs]))
    last = _last_compiled.get(kept.code, _Compilation(0, 0, 0, 0))
    calls_since = forward.number - last.call
    count = last.in_a_row + calls_since if last.graph == graph and calls_since in (0, 1) else 1
    _last_compiled[kept.code] = _Compilation(graph, sizes, forward.number, count)
    forward.has_counter |= last.sizes == sizes and calls_since == 1
    if count >= (MOST_IN_A_ROW_IF_DYNAMIC if kept.hints() else MOST_IN_A_ROW) or is_last_recompile():
        _warn(kept, name, "it will run eagerly, and the modules that it calls are compiled apart")
        dynamo.skip_frame("it is compiled again in every step")


def _warn(kept: Kept, name: str, consequence: str) -> None:
    if any(getattr(value, "requires_grad", False) and value.dim() for value in kept.inputs):
        warnings.warn(
            f"Dynamo keeps compiling {name} again, so {consequence}. TORCH_LOGS=recompiles shows why. Often "
            "a dict grows in each step, or sizes change under dynamic=False.",
            stacklevel=2,
        )
