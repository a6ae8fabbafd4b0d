"""Repeating code that Dynamo cannot trace: recurrent layers, and methods under `torch.compiler.disable`.

Each call of it is a stretch of the step, which either keeps what it saves or makes it again in the backward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..eager import dispatch, generators, tape_region
from ._torch import dynamo, watching
from .stand_ins import ORIGINAL, StandIn
from .step import Shares, current


class _Untraced(StandIn):
    needs_dynamo_off = False
    """It is traceable, and untraced only when something untraced calls it."""
    shares: Shares | None = None
    can_repeat = True

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            is_traced = self.needs_dynamo_off and not dynamo.is_off()
            if not is_traced and self._is_a_stretch():
                return self._run(args, kwargs)
        return self.original(*args, **kwargs)

    @dispatch.runs_uncompiled
    def _is_a_stretch(self) -> bool:
        step = current.get()
        is_watched = step is not None and step.survey is not None and torch.is_grad_enabled()
        return is_watched and self.can_repeat and not watching.has_saved_tensor_hooks()

    @dispatch.runs_uncompiled
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, plainly = current.get(), partial(self.original, *args, **kwargs)
        assert step is not None
        drawn = generators.states_for([*args, *kwargs.values()]) if self.shares is None else []
        try:
            result, shares = step.run_stretch(plainly, partial(self._repeating, args, kwargs), self.shares)
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):  # As torch.func's transforms say.
                raise
            vars(self)["can_repeat"] = False
            generators.restore(drawn)
            return plainly()
        vars(self)["shares"] = shares
        return result

    def _repeating(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], on_save: Callable[[Tensor], None]
    ) -> Any:
        with tape_region(on_save):
            return self.original(*args, **kwargs)


class _Recurrent(_Untraced):
    """The tape cannot repeat cuDNN's kernel, nor a GRU's writes. torch's own Python is safe to run twice."""

    def _repeating(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], on_save: Callable[[Tensor], None]
    ) -> Any:
        listeners = [on_save]

        def run(*given: Any) -> Any:
            with watching.also_on_save(listeners.pop() if listeners else lambda _: None):
                return self.original(*given, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=self.draws)


def mark_untraced(modules: list[nn.Module]) -> None:
    """If an untraced method may call blocks, those are the stretches, and one at a time is made again."""
    for module in modules:
        # cuDNN keeps a dropout state of its own, which cannot be rewound.
        if type(module) in (nn.RNN, nn.LSTM, nn.GRU) and (
            not module.dropout or next(module.parameters()).is_cpu
        ):
            _Recurrent.install(module, "forward", draws=bool(module.dropout))
        names = list(_disabled_methods(module))
        blocks = _blocks_in(module) if names else []
        for block in blocks:
            _Untraced.install(block, "forward", needs_dynamo_off=True)
        for name in () if blocks else names:
            _Untraced.install(module, name)


def _disabled_methods(module: nn.Module) -> Iterator[str]:
    own = (kind for kind in type(module).__mro__ if not kind.__module__.startswith(("torch.", "builtins")))
    for table in (vars(module), *map(vars, own)):
        for name, value in list(table.items()):
            is_method = isinstance(value, FunctionType) and not name.startswith(("__", "_compiled_call"))
            if is_method and dynamo.is_disabled(value) and not hasattr(value, ORIGINAL):
                yield name


def _blocks_in(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that stand in a row and have modules of their own."""
    children = list(module.children())
    is_row = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
    if is_row and all(list(child.children()) and not isinstance(child, nn.ModuleList) for child in children):
        return children
    return [block for child in children for block in _blocks_in(child)]
