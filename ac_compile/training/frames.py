"""What becomes of each graph that Dynamo captures under `compile`."""

from __future__ import annotations

import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import fx

from ..eager import dispatch
from ..graph import Code, Setup, is_last_recompile
from ..lasting import WhileNeeded
from ..recording import record
from . import huggingface, masks
from ._torch import dynamo, parallel
from ._torch.cutting import Section
from ._torch.kept import Kept
from .assigning import GraphCall, admitted
from .cut import Compiled
from .graphs import Role, StepGraph
from .inference import InferenceGraph
from .sections import Sections, worth_cutting
from .stand_ins import BLOCK_FRAME, MODEL_FRAME, Scope, scope
from .step import current

MOST_IN_A_ROW, MOST_IN_A_ROW_IF_DYNAMIC = 4, 5
"""Calls in which a frame is compiled to the same graph. Its guards are then on a counter, not sizes."""
_ROLES = {MODEL_FRAME: Role.MODEL, BLOCK_FRAME: Role.BLOCK}


class _Compilation(NamedTuple):
    graph: int
    sizes: int
    """Both are hashes."""
    call: int
    in_a_row: int
    """The calls that gave this graph."""


_last_compiled: weakref.WeakKeyDictionary[types.CodeType, _Compilation] = weakref.WeakKeyDictionary()


def compile_for_steps(
    module: fx.GraphModule, inputs: Sequence[Any], setup: Setup, has_budget: bool, may_cut: bool
) -> Callable[..., Any]:
    if has_budget and (step := current.get()):
        step.has_garbage = True
    if dispatch.inside_custom_function():
        return module.forward  # It is hand-written to be lean, and is measured with its backward.
    huggingface.leave_masks_to_eager_code(module)
    masks.drop_needless_masks(module, inputs)
    if (calling := scope.get()) and has_budget:
        huggingface.permit_custom_repeats(module, calling.checkpointed())
    kept = Kept(module, inputs)
    if calling and not calling.is_strict:
        _settle(kept, calling)
    compile_one = partial(_compiled, setup, has_budget)
    if may_cut and (sections := _sections(kept)):
        return Sections(kept, sections, setup, compile_one)
    return compile_one(kept, _role(kept)).run


def _role(kept: Kept) -> Role:
    return _ROLES.get(kept.code.co_name.rpartition("_")[0], Role.OTHER)


def _sections(kept: Kept) -> list[Section]:
    return worth_cutting(kept.module) if _role(kept) is Role.MODEL and kept.ends_frame else []


def _compiled(setup: Setup, has_budget: bool, kept: Kept, role: Role) -> Compiled:
    graph = StepGraph(kept, setup, has_budget, role, _final_code)
    if graph.first.has_backward:
        return Compiled(partial(_run_training, graph), graph, graph.first.run)
    inference = InferenceGraph(kept, graph.first.run, setup.target.fused)
    return Compiled(partial(_run_inference, inference), None, graph.first.run)


def _final_code(graph: StepGraph) -> Code | None:
    step, args = current.get(), graph.kept.real_inputs
    if step is None or args is None:
        return None
    return step.foretold(call := GraphCall(graph, graph.first_caps), args) or step.quick_start(call)


def _prepare_whole(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether DDP may split it. Its cuts fall inside blocks, where each would hold a wide tensor."""
    if not (calling := scope.get()):
        return True
    masks.drop_needless_masks(module, inputs)
    return not (calling.has_budget and _sections(Kept(module, inputs)))


seeing_whole_graphs = WhileNeeded(partial(parallel.before_splitting, _prepare_whole))
"""A mask is made in the first of DDP's parts, and read in all of them."""


def _settle(kept: Kept, calling: Scope) -> None:
    """Out of recompiles, Dynamo would stop compiling the models that the frame calls too."""
    graph, sizes = hash(kept.module.code), hash(str([getattr(value, "shape", ()) for value in kept.inputs]))
    last = _last_compiled.get(kept.code, _Compilation(0, 0, 0, 0))
    calls_since = calling.number - last.call
    count = last.in_a_row + calls_since if last.graph == graph and calls_since in (0, 1) else 1
    _last_compiled[kept.code] = _Compilation(graph, sizes, calling.number, count)
    if last.sizes == sizes and calls_since == 1:
        calling.on_counter()
    if count >= (MOST_IN_A_ROW_IF_DYNAMIC if kept.hints() else MOST_IN_A_ROW) or is_last_recompile():
        if any(getattr(value, "requires_grad", False) and value.dim() for value in kept.inputs):
            warnings.warn(
                f"Dynamo keeps compiling {_name_of_frame(kept)} again, so it will run eagerly, and the "
                "modules that it calls are compiled apart. TORCH_LOGS=recompiles shows why. Often a dict "
                "grows in each step.",
                stacklevel=2,
            )
        dynamo.skip_frame("it is compiled again in every step")


def _name_of_frame(kept: Kept) -> str:
    code = kept.code
    is_ours = _role(kept) is not Role.OTHER
    return "the function" if is_ours else f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _run_training(graph: StepGraph, *args: Any) -> Sequence[Any]:
    if dynamo.is_tracing():
        return graph.run(graph.first, args, lambda _: None)
    if (step := current.get()) is not None:
        return step.run(graph, args)
    caps = graph.caps_of(args)
    code = admitted(graph, graph.repeatable(caps, partial(graph.lowest, caps)), args)
    record(code.plan)
    return graph.run(code, args, lambda _: None)


def _run_inference(graph: InferenceGraph, *args: Any) -> Any:
    step = current.get()
    if step and step.survey and not dynamo.is_tracing():
        step.make_room(graph.traced_bytes)
        return step.survey.watcher.ignoring(graph.run, step.survey, args)
    return graph.compiled(*args)
