"""Tracing a call with Dynamo, on fake tensors, and stopping before anything runs."""

from __future__ import annotations

import copy
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import fx, nn
from torch._dynamo import config as dynamo_config
from torch._dynamo import trace_rules
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException, Unsupported, UserError
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..graph import uncached, with_own_cache
from ..joint import leaves

_DROPOUT_POSITION = 4
_ROUTE = "_compiled_call_impl"
_NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)


class _Finished(BaseException):
    """Ends a trace with a value. It is no Exception, so that torch's handlers let it by."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _ModelFailed(BaseException):
    """Carries the model's own exception, as its cause, past torch's handlers."""


class GraphBreak(ValueError):
    """The call is more than one graph."""


def fake_maker(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes tensors like the given ones, on `device`, with no memory behind them."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(like: torch.Tensor) -> torch.Tensor:
        with mode:
            made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
            if isinstance(like, nn.Parameter):
                return nn.Parameter(made, like.requires_grad)
            return made.requires_grad_(like.requires_grad)

    return fake


def trace(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    use: Callable[[fx.GraphModule, Sequence[Any]], Any],
) -> Any:
    """What `use` makes of Dynamo's graph and its inputs. It is called where a backend would be."""

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> NoReturn:
        raise _Finished(use(module, inputs))

    call = with_own_cache(_call, "ac_compile_explain")
    try:
        with _tracing_afresh():
            torch.compile(call, backend=backend, fullgraph=True, dynamic=False)(model, args, kwargs)
    except _Finished as finished:
        return finished.value
    except _ModelFailed as failure:
        cause = failure.__cause__
        raise ValueError(f"The model fails on these inputs: {type(cause).__name__}: {cause}") from cause
    except BackendCompilerFailed as error:
        raise error.inner_exception from None
    except (Unsupported, UserError) as error:
        raise GraphBreak(_summary(error)) from error
    except TorchDynamoException as error:
        raise ValueError(f"The model fails on these inputs: {_summary(error)}") from error
    no_backward()


def _call(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise ValueError(
            "torch.compile is switched off, so the step cannot be traced without running it. "
            "Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE."
        )
    return model(*args, **kwargs)


@contextmanager
def _tracing_afresh() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("default"),
        dynamo_config.patch(suppress_errors=False),
        uncached(),
    ):
        yield


@contextmanager
def without_dynamos_warnings() -> Iterator[None]:
    """They are about running what is traced, and nothing runs here."""
    logger = logging.getLogger("torch._dynamo")
    level = logger.level
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\.")
        logger.setLevel(logging.ERROR if level == logging.WARNING else level)
        try:
            yield
        finally:
            logger.setLevel(level)


def no_backward() -> NoReturn:
    raise ValueError(
        "The call has no backward: nothing that it returns requires a gradient. "
        "Unfreeze a parameter, or return the loss."
    )


def _summary(error: Exception) -> str:
    """The first line of Dynamo's report, and the innermost line of the user's code."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    cause = next((line for line in lines if ": got " in line), lines[0]).rpartition(": got ")[2]
    frames = getattr(error, "real_stack", None) or ()
    own = [frame for frame in frames if not _is_library(frame.filename)]
    return cause.strip() + (f" ({own[-1].filename}:{own[-1].lineno})" if own else "")


def _is_library(filename: str) -> bool:
    return filename == __file__ or filename.startswith(torch.__file__.removesuffix("__init__.py"))


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Modules that were compiled in place are called as they were written, for a while."""
    routes = {m: vars(m).pop(_ROUTE) for m in model.modules() if _ROUTE in vars(m)}
    try:
        yield
    finally:
        for module, route in routes.items():
            vars(module)[_ROUTE] = route


def cuda_autocast() -> torch.dtype | None:
    """The type of an autocast for CUDA around the caller.

    With no GPU, torch turns it off as it is made. It then shows only as an open one that is not the CPU's.
    """
    is_open = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    was_turned_off = is_open and not torch.cuda.is_available() and not torch.is_autocast_enabled("cpu")
    return torch.get_autocast_dtype("cuda") if was_turned_off or torch.is_autocast_enabled("cuda") else None


@contextmanager
def autocasting_for_cuda(dtype: torch.dtype | None) -> Iterator[None]:
    """Makes the CPU's autocast stand in for CUDA's: around the model with `dtype`, and wherever it asks."""
    usual = torch.autocast.__init__

    def on_cpu(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        usual(self, device_type, dtype, enabled, cache_enabled)

    with (
        patch.object(torch.autocast, "__init__", on_cpu),
        torch.autocast("cpu", dtype) if dtype else nullcontext(),
    ):
        yield


def drop_attention_dropout(module: fx.GraphModule) -> None:
    """A GPU's fused attention drops out at no cost in memory. The CPU's would hold every score."""
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            for node in inner.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
                node.args, node.kwargs = _without_dropout(node.args, node.kwargs)
            inner.recompile()


def _without_dropout(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if len(args) > _DROPOUT_POSITION:
        return (*args[:_DROPOUT_POSITION], 0.0, *args[_DROPOUT_POSITION + 1 :]), kwargs
    return tuple(args), {**kwargs, "dropout_p": 0.0}


@contextmanager
def as_one_op(
    model: nn.Module,
    held: Sequence[torch.Tensor],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    attention_dropout: bool,
) -> Iterator[tuple[Callable[..., Any], list[torch.Tensor]]]:
    """A function of flat tensors that Dynamo does not look into, so it has no graph breaks, and its inputs.

    AOTAutograd runs its Python on fake tensors, on a copy of the model. `held` are the model's tensors.
    """
    flat, structure = tree_flatten((args, kwargs))
    given = list({id(t): t for t in (*held, *flat) if isinstance(t, torch.Tensor)}.values())

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        traced = dict(zip(map(id, given), tensors, strict=True))
        twin = copy.deepcopy(model, dict(traced))
        its_args, its_kwargs = tree_unflatten([traced.get(id(leaf), leaf) for leaf in flat], structure)
        with _Naming(twin, attention_dropout), _blaming_the_model():
            return [leaf for leaf in leaves(twin(*its_args, **its_kwargs)) if isinstance(leaf, torch.Tensor)]

    torch.compiler.allow_in_graph(run)
    try:
        yield run, given
    finally:
        # `disallow_in_graph` would ban its id for good, and so whatever function gets that id next.
        trace_rules._allowed_callable_ids.remove(id(run))


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    """Dynamo reports an exception of the model's own as a graph break too. Running its Python tells which."""
    try:
        yield
    except _NEEDS_DATA:
        raise
    except Exception as error:
        raise _ModelFailed from error


class _Naming(TorchFunctionMode):
    """Gives each op the module and the source line that Dynamo would have."""

    def __init__(self, model: nn.Module, attention_dropout: bool) -> None:
        super().__init__()
        self.names = {id(module): name for name, module in model.named_modules()}
        self.attention_dropout = attention_dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and not self.attention_dropout:
            args, kwargs = _without_dropout(args, kwargs)
        if fx_traceback.has_preserved_node_meta():
            fx_traceback.get_current_meta().update(self._place())
        return func(*args, **kwargs)

    def _place(self) -> dict[str, Any]:
        frames, frame = [], sys._getframe(2)
        while frame.f_code.co_filename != __file__ and frame.f_back:
            frames.append(frame)
            frame = frame.f_back
        owners = (self.names.get(id(frame.f_locals.get("self"))) for frame in frames)
        path = "".join(f"[{step!r}]" for step in next(filter(None, owners), "").split(".") if step)
        lines = [f'File "{frame.f_code.co_filename}", line {frame.f_lineno}' for frame in reversed(frames)]
        return {"nn_module_stack": {"": (f"L['self']{path}", nn.Module)}, "stack_trace": "\n".join(lines)}
