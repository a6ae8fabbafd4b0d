"""Checks on the arguments of `backend` and `compile`. Each error names the value and the remedy."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .budget import Budget, parse_budget
from .graph import Setup
from .inductor import calling
from .lift import Target

OWN_OPTIONS = ("budget", "compiler", "on_miss", "tiling")
Blocks = type[nn.Module] | Iterable[type[nn.Module] | nn.Module] | None


def require_one_of(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if not any(type(value) is type(each) and value == each for each in allowed):
        raise ValueError(f"{name}={value!r} is not known. Use {' or '.join(map(repr, allowed))}.")


def setup_for(compiler: str, tiling: bool, mode: str | None, options: dict[str, Any] | None) -> Setup:
    """`mode` and `options` are torch.compile's."""
    settings, fused = _inductor_options(mode, options or {}), compiler == "inductor"
    if settings and not fused:
        raise ValueError(
            f"mode={mode!r} and options={options!r} are for Inductor, but compiler={compiler!r}. Drop one."
        )
    target = Target(fused, replays=not (fused and calling.uses_cuda_graphs(settings)), is_exact=not fused)
    return Setup(target, tiling, settings)


def _inductor_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    known = calling.option_names() if options else []
    for name in options:
        if name in OWN_OPTIONS:
            raise ValueError(
                f"options has {name!r}, which is an argument of ac_compile.backend(). Pass it there."
            )
        if name == "custom_partitioner_fn":
            raise ValueError(
                "options has 'custom_partitioner_fn', but ac_compile is the partitioner. Remove it."
            )
        if str(name).replace("-", "_") not in known:
            near = "".join(
                f" Did you mean {n!r}?"
                for n in difflib.get_close_matches(str(name), [*OWN_OPTIONS, *known], 1)
            )
            raise ValueError(
                f"Unknown option {name!r}: it is neither one of {OWN_OPTIONS} nor Inductor's.{near}"
            )
    if options.get("cpp_wrapper") or options.get("fx_wrapper"):
        raise ValueError(
            f"options={options!r} replaces the code that the peak is read from. Remove the wrapper option."
        )
    try:
        return calling.config_for(mode, options)
    except RuntimeError as error:
        raise ValueError(f"Inductor refused mode={mode!r}, options={options!r}: {error}") from None


def usable_offload(nbytes: int, budget: Budget, setup: Setup) -> int:
    if nbytes and not budget:
        raise ValueError('offload= has no budget to meet. Give one too, such as "auto".')
    if nbytes and calling.uses_cuda_graphs(setup.options):
        warnings.warn(
            "offload= is ignored, as CUDA graphs keep their tensors at fixed addresses. To offload, drop "
            "the mode or the option that turns them on.",
            stacklevel=3,
        )
        return 0
    return nbytes


def is_budget(text: str) -> bool:
    try:
        return bool(parse_budget(text, allow_auto=True))
    except ValueError:
        return False


def require_callable(model: object) -> None:
    if not callable(model) or isinstance(model, type):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        hint = (
            "trainer.compute_loss" if hasattr(model, "compute_loss") else "the function that returns the loss"
        )
        raise TypeError(
            f"compile needs a function or an nn.Module, not {what}. Wrap {hint}, without calling it. As a "
            'decorator, write @ac_compile.compile("6GiB") or @ac_compile.compile(budget=...).'
        )


def wanted_blocks(blocks: Blocks) -> list[Any] | None:
    if blocks is None:
        return None
    is_one = isinstance(blocks, (type, str)) or not isinstance(blocks, Iterable)
    wanted: list[Any] = [blocks] if is_one else list(blocks)  # type: ignore[arg-type]
    if not wanted:
        raise ValueError("blocks is empty. Name a class or some submodules, or pass blocks=None.")
    for each in wanted:
        if not issubclass(each if isinstance(each, type) else type(each), nn.Module):
            raise TypeError(
                f"blocks has {each!r}, which is neither a module nor a module's class. Pass one of those."
            )
    return wanted


def find_named(wanted: list[Any], inner: list[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(module for each in wanted for module in _matching(each, inner)))


def _matching(wanted: Any, inner: list[nn.Module]) -> list[nn.Module]:
    found = [
        each for each in inner if (isinstance(each, wanted) if isinstance(wanted, type) else each is wanted)
    ]
    if not found:
        name = wanted.__name__ if isinstance(wanted, type) else f"an instance of {type(wanted).__name__}"
        present = ", ".join(sorted({type(each).__name__ for each in inner})) or "none"
        raise ValueError(
            f"blocks has {name}, which is not in the model. Its submodules' classes are: {present}."
        )
    return found


def require_known(kwargs: dict[str, Any]) -> None:
    known = [name for name in inspect.signature(torch.compile).parameters if name not in ("model", "backend")]
    if "backend" in kwargs:
        raise TypeError(f"backend={kwargs['backend']!r}: ac_compile is the backend. Choose with compiler=.")
    for name in kwargs.keys() - known:
        own = *OWN_OPTIONS, "blocks", "loss_only", "largest", "offload"
        near = difflib.get_close_matches(name, [*known, *own], 1)
        hint = f"Did you mean {near[0]!r}?" if near else "It takes those of backend() and torch.compile."
        raise TypeError(f"compile() has no keyword {name!r}. {hint}")
