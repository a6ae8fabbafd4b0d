"""The dispatcher, the autograd engine and Dynamo, as the eager tape needs them."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.decorators import DynamoConfigPatchProxy
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Mode = TypeVar("_Mode")


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would stand aside, and `torch.cond` and FlexAttention depend on it."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """`runs_uncompiled` does the same at no cost per call."""
        return False


def innermost_mode(kind: type[_Mode]) -> _Mode | None:
    return next((m for m in reversed(_get_current_dispatch_mode_stack()) if isinstance(m, kind)), None)


@contextlib.contextmanager
def as_inside_a_mode() -> Iterator[None]:
    """Run operators where a dispatch mode saw them: past autocast, autograd and overrides."""
    with (
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C.DisableTorchFunction(),
    ):
        yield


def inside_custom_function() -> bool:
    """`Function.apply` switches forward-mode AD off around `forward`; `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def inside_inductor_code() -> bool:
    """Generated code calls some operators, then overwrites their results with kernels that no mode sees."""
    if torch.is_grad_enabled():  # It always runs with gradients off, and the search below is slow.
        return False
    compiled = getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)
    return compiled is not None and frame_running(compiled.__call__.__code__) is not None


def frame_running(code: CodeType) -> FrameType | None:
    frame = sys._getframe().f_back  # Naming its own frame would make a cycle.
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def backward_id() -> int | None:
    """Identifies the backward pass that is running, if any."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_node_id() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def inside_custom_backward() -> bool:
    return isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction)


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pack and unpack hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def can_hook_saved_tensors() -> bool:
    """torch.func's transforms forbid it."""
    return torch.is_grad_enabled() and torch._C._autograd._saved_tensors_hooks_is_enabled()


def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def runs_uncompiled(function: _Function) -> _Function:
    """Dynamo may inline `function` into a graph. Where it does not, nothing in the call is compiled."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def break_graph(reason: str) -> None:
    """Only while Dynamo traces. The reason is a warning, and with `fullgraph=True` also the error's text."""
    _warn_while_tracing(reason)
    torch._dynamo.graph_break(msg=reason)


@torch.compiler.assume_constant_result
def _warn_while_tracing(message: str) -> None:
    warnings.warn(message, stacklevel=1)


# Dynamo refuses side effects in a checkpoint, since PyTorch's eager one would repeat them. Ours would not.
allowing_side_effects = DynamoConfigPatchProxy(
    torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
)
