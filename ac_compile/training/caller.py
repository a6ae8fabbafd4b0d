"""`compile`: one budget for a module's whole call, however many graphs it has."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

from ..api import OWN_OPTIONS, backend
from ..budget import Budget, BudgetLike
from ._torch import dynamo
from .huggingface import attribute_set, layers_in_sight
from .outputs import only_loss
from .run import Session
from .step import BLOCK_FRAME, MODEL_FRAME, SharedBackend, current

Model = TypeVar("Model", bound=nn.Module)
Blocks = type[nn.Module] | Iterable[type[nn.Module] | nn.Module] | None


def compile(
    model: Model, budget: BudgetLike = None, *, blocks: Blocks = None, loss_only: bool = False, **kwargs: Any
) -> Model:
    """Compiles `model` in place and returns it. One call and its backward stay within `budget`.

    budget: as for `backend`, but for all of the call's graphs and the eager code between them.
    blocks: a class, or a list of classes or submodules, to compile apart. Equal blocks compile once.
    loss_only: in training mode, return the loss and nothing else, so that logits need never exist.
    kwargs: those of `backend` and of `torch.compile`.

    Calls with gradients off, as in evaluation and `generate`, run the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"compile needs an nn.Module, not a {type(model).__name__}. Wrap a function in a module, or use "
            "torch.compile(function, backend=ac_compile.backend(budget))."
        )
    if hasattr(model, "_orig_mod"):
        raise TypeError("This model is what torch.compile returned. Pass the original module instead.")
    if not isinstance(loss_only, bool):
        raise TypeError(f"loss_only={loss_only!r} is not known. Use True or False.")
    chosen = backend(budget, **{name: kwargs.pop(name) for name in OWN_OPTIONS if name in kwargs})
    _require_known(kwargs)
    chosen.request(kwargs.get("mode"), kwargs.get("options"))
    found = _find_blocks(model, blocks)
    if not kwargs.get("disable"):
        shared = SharedBackend(Budget(lowest=bool(chosen.budget)), chosen.compiler, "raise", chosen.tiling)
        session = Session(model, chosen.budget, chosen.on_miss)
        dynamo.route_calls(model, _Caller(session, found, loss_only, kwargs | {"backend": shared}).__call__)
    return model


class _Caller:
    def __init__(
        self, session: Session, blocks: list[nn.Module], loss_only: bool, options: dict[str, Any]
    ) -> None:
        self.session, self.model, self.loss_only = session, session.model, loss_only
        entry = dynamo.with_own_cache(_enter_model, MODEL_FRAME)
        self.entry = torch.compile(entry, **options | ({"fullgraph": False} if blocks else {}))
        entries = {type(block): dynamo.with_own_cache(_enter_block, BLOCK_FRAME) for block in blocks}
        strict = options if options.get("fullgraph") else None
        self.originals: dict[nn.Module, Callable[..., Any]] = {}
        self.forwards = {block: self._apart(block, entries[type(block)], strict) for block in blocks}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return dynamo.call_with_hooks(self.model, args, kwargs)
        if current.get() is not None:  # Part of a larger model, whose budget covers it.
            return self._forward(args, kwargs)
        return self.session.step(self._forward, args, kwargs)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            # Blocks may each need a graph, say for their index into a cache, and share their code.
            stack.enter_context(dynamo.strict_limits(max(len(self.forwards), 1)))
            stack.enter_context(layers_in_sight(self.model, bool(self.session.budget)))
            for block, forward in self.forwards.items():
                if vars(block).get("forward") is forward:  # The model is calling itself.
                    continue
                self.originals[block] = block.forward
                stack.enter_context(attribute_set(block, "forward", forward))
            try:
                return self.entry(self.model, self.loss_only and self.model.training, args, kwargs)
            except dynamo.OutOfRecompiles as error:
                raise RuntimeError(
                    "Dynamo ran out of recompiles, and would now run part of the model eagerly, outside "
                    "the budget. Its log names the function and the cause. Remove the cause, pass "
                    "dynamic=True, or raise torch._dynamo.config.recompile_limit."
                ) from error

    def _apart(self, block: nn.Module, entry: Callable[..., Any], strict: dict[str, Any] | None) -> Any:
        """A `forward` that ends the caller's graph, and starts one that equal blocks share."""
        entry = entry if strict is None else torch.compile(entry, **strict)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return entry(self.originals[block], args, kwargs)

        return torch.compiler.disable(forward, recursive=strict is not None)


def _enter_model(model: nn.Module, loss_only: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = dynamo.call_with_hooks(model, args, kwargs)
    return only_loss(result) if loss_only else result


def _enter_block(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _find_blocks(model: nn.Module, blocks: Blocks) -> list[nn.Module]:
    if blocks is None:
        return []
    is_one = isinstance(blocks, (type, str)) or not isinstance(blocks, Iterable)
    wanted: list[Any] = [blocks] if is_one else list(blocks)  # type: ignore[arg-type]
    if not wanted:
        raise ValueError("blocks is empty. Name a class or some submodules, or pass blocks=None.")
    inner = [module for module in model.modules() if module is not model]
    return list(dict.fromkeys(module for each in wanted for module in _matching(each, inner)))


def _matching(wanted: object, inner: list[nn.Module]) -> list[nn.Module]:
    is_class = isinstance(wanted, type) and issubclass(wanted, nn.Module)
    if not is_class and not isinstance(wanted, nn.Module):
        raise TypeError(
            f"blocks has {wanted!r}, which is neither a module nor a module's class. Pass one of those."
        )
    found = [each for each in inner if (isinstance(each, wanted) if is_class else each is wanted)]  # type: ignore[arg-type]
    if not found:
        name = wanted.__name__ if isinstance(wanted, type) else f"an instance of {type(wanted).__name__}"
        present = ", ".join(sorted({type(each).__name__ for each in inner})) or "none"
        raise ValueError(
            f"blocks has {name}, which is not in the model. Its submodules' classes are: {present}."
        )
    return found


def _require_known(kwargs: dict[str, Any]) -> None:
    known = [name for name in inspect.signature(torch.compile).parameters if name not in ("model", "backend")]
    if "backend" in kwargs:
        raise TypeError(f"backend={kwargs['backend']!r}: ac_compile is the backend. Choose with compiler=.")
    for name in kwargs.keys() - known:
        near = difflib.get_close_matches(name, [*known, *OWN_OPTIONS, "blocks", "loss_only"], 1)
        hint = f"Did you mean {near[0]!r}?" if near else "It takes those of backend() and torch.compile."
        raise TypeError(f"compile() has no keyword {name!r}. {hint}")
