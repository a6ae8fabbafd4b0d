"""Finds a model's blocks: the modules that a user would checkpoint. No other place decides what a block is.

They are the members of its stacks, which are lists of modules that have modules of their own. What stands
outside any stack is a block too, but a lone one: repeating it gains little, unless a loop calls it many
times.
"""

from __future__ import annotations

import enum
import inspect
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import FunctionType

from torch import nn

from ..watch import parallel
from ._torch import dynamo

ORIGINAL = "ac_compile_original"
"""The attribute by which a wrapper that `compile` made is known."""
LEAST_NODES, NODES_FOR_A_MODULE = 600, 25
"""A Llama layer has 65 nodes and 14 modules. A block that passes both has unrolled a long loop."""
_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_RECURRENT = (nn.RNN, nn.LSTM, nn.GRU)


class Standing(enum.Enum):
    NAMED = enum.auto()
    """In `blocks=`."""
    STACKED = enum.auto()
    LONE = enum.auto()
    OUTER = enum.auto()
    """A small model whose parts are lone blocks. It is one itself only if a loop calls it."""
    UNTRACEABLE = enum.auto()
    """A recurrent layer, or a method under `torch.compiler.disable`."""


@dataclass(frozen=True)
class Block:
    """A method of a module, whose calls can each be a segment. It does not keep the module alive."""

    module: weakref.ref[nn.Module]
    name: str
    """For messages."""
    standing: Standing
    kind: Hashable
    """Equal for blocks with the same classes and the same shapes of parameters."""
    most_nodes: int
    method: str = "forward"


def find_blocks(roots: Sequence[nn.Module], named: Sequence[nn.Module] = ()) -> list[Block]:
    """The user's `named` ones take the place of any others that Dynamo could trace."""
    paths = {module: path for root in reversed(roots) for path, module in root.named_modules()}
    found = dict.fromkeys(named, Standing.NAMED)
    for root in () if named else roots:
        found.update(_within(root, is_root=True))
    sites = {(module, "forward"): standing for module, standing in found.items()}
    for module in paths:
        methods = ["forward"] if type(module) in _RECURRENT else _disabled_methods(module)
        # If such a method calls blocks, those are repeated one at a time.
        if methods and not _holds_a_stack(module):
            sites |= {(module, method): Standing.UNTRACEABLE for method in methods}
    return [_block(module, paths[module], method, standing) for (module, method), standing in sites.items()]


def stacked_in(roots: Iterable[nn.Module]) -> list[nn.Module]:
    found = (each for root in roots for each in _within(root, is_root=True))
    return [module for module, standing in found if standing is Standing.STACKED]


def traced_blocks() -> dict[int, Standing]:
    """By id, while Dynamo waits for a backend. A function may reach models that nothing else leads to."""
    found = (each for root in outermost(dynamo.traced_modules()) for each in _within(root, is_root=True))
    return {id(module): standing for module, standing in found if standing is not Standing.OUTER}


def traced_stacks() -> set[int]:
    """Those of them at which a graph is cut."""
    return {key for key, standing in traced_blocks().items() if standing is Standing.STACKED}


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    inner: set[nn.Module] = set()
    for module in modules:
        if module not in inner:
            inner.update(part for child in module.children() for part in child.modules())
    return [module for module in modules if module not in inner]


def _block(module: nn.Module, path: str, method: str, standing: Standing) -> Block:
    name = f"{path} ({type(module).__name__})" if path else type(module).__name__
    kind = hash((method, _classes(module), *(parameter.shape for parameter in _initialized(module))))
    most_nodes = max(LEAST_NODES, NODES_FOR_A_MODULE * len(_classes(module)))
    return Block(weakref.ref(module), name, standing, kind, most_nodes, method)


def _within(module: nn.Module, is_root: bool = False) -> Iterator[tuple[nn.Module, Standing]]:
    module = parallel.unwrapped(module)
    parts = _composite_children(module)
    if _is_stack(module):
        for part in parts:
            yield from _within(part) if _is_stage(part) else [(parallel.unwrapped(part), Standing.STACKED)]
    elif _holds_a_stack(module) or not _is_callable(module):
        for part in parts:
            yield from _within(part)
    elif is_root and parts:
        yield module, Standing.OUTER
        for part in parts:
            yield from _within(part)
    else:
        yield module, Standing.LONE


def _composite_children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if next(child.children(), None) is not None]


def _is_callable(module: nn.Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def _is_stack(module: nn.Module) -> bool:
    """A list may hold one block many times."""
    if not isinstance(module, _LISTS):
        return False
    members = module.values() if isinstance(module, nn.ModuleDict) else module
    parts = set(_composite_children(module))
    return sum(member in parts for member in members) > 1


def _holds_a_stack(module: nn.Module) -> bool:
    return any(map(_is_stack, module.modules()))


def _is_stage(module: nn.Module) -> bool:
    """Whether it is mostly a stack of blocks itself. Experts stand side by side, and so are none."""
    if not _is_callable(module):
        return True
    stacks = (part for path, part in module.named_modules() if "expert" not in path and _has_twins(part))
    inside = {parameter for stack in stacks for parameter in _initialized(stack)}
    return 2 * sum(each.numel() for each in inside) > sum(each.numel() for each in _initialized(module))


def _has_twins(module: nn.Module) -> bool:
    """A Sequential may be just the layers of one block, so more has to be alike there."""
    if not _is_stack(module):
        return False
    likeness = _classes if isinstance(module, nn.Sequential) else type
    parts = set(_composite_children(module))
    return any(a in parts and likeness(a) == likeness(b) for a, b in pairwise(module.children()))


def _classes(module: nn.Module) -> tuple[type, ...]:
    return tuple(map(type, module.modules()))


def _initialized(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]


def _disabled_methods(module: nn.Module) -> list[str]:
    own = (kind for kind in type(module).__mro__ if not kind.__module__.startswith(("torch.", "builtins")))
    members = (item for table in (vars(module), *map(vars, own)) for item in list(table.items()))
    return [
        name
        for name, value in members
        if isinstance(value, FunctionType)
        and not name.startswith(("__", "_compiled_call"))
        and dynamo.is_disabled(value)
        and not hasattr(value, ORIGINAL)
    ]
