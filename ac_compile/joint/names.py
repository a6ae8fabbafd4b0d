"""Where in the user's program a tensor comes from."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from itertools import islice

import torch
from torch import fx

from ._torch import aot, ops
from .turns import loop_results, open_loop

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(os.path.abspath(__file__)))
)
# One step of a path as Dynamo spells it: ['key'], [0], getattr's , 'key') or .attribute.
_STEP = re.compile(r"""(?:\[|, )(['"])(.*?)\1[\])]|\[(\d+)\]|\.([^.\[,]+)""", re.DOTALL)
# What Dynamo's paths have and `named_modules` does not.
_PLUMBING = frozenset({"_modules", "_orig_mod", "_checkpoint_wrapped_module", "__self__", "__dict__"})
# A variable with one of these names is the model itself, which has no name in `named_modules`.
_WHOLE_MODEL = frozenset({"self", "fn", "model", "module", "mod"})
_NEIGHBOURS_ASKED = 8  # A node further away would name the wrong module.
_PLAIN_NAMES = {"to_copy": "cast", "convert_element_type": "cast"}


def op_name(node: fx.Node) -> str:
    """The op as the model called it, not the piece that it was decomposed into."""
    while ops.is_element(node) and node.args[0].target not in (open_loop, loop_results):
        node = node.args[0]
    if node.op == "placeholder":
        return "incoming gradient" if "tangents" in node.name else "copy of an input"
    name = aot.called_name(node).strip("_")
    name = re.sub(r"^native_|_legit(_functional)?|_for_cpu|_forward$|_data$", "", name)
    return _PLAIN_NAMES.get(name, re.sub(r"scaled_dot_product_\w*attention", "attention", name))


def module_name(node: fx.Node) -> str:
    """The innermost module's dotted path, as `named_modules` gives it."""
    return _own_or_inherited(node, _module_name)


def source_line(node: fx.Node) -> str:
    """The innermost frame outside torch and this package, as file:line."""
    return _own_or_inherited(node, _source_line)


def _own_or_inherited(node: fx.Node, read: Callable[[fx.Node], str | None]) -> str:
    """Autograd's sums of gradients, and nodes made by a compiler pass, are placed by what they read."""
    nearest = [node]
    for each in islice(nearest, _NEIGHBOURS_ASKED):
        if (found := read(each)) is not None:
            return found
        nearest += reversed(each.all_input_nodes)
    return ""


def _module_name(node: fx.Node) -> str | None:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        was_called_by_user = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack")
        return "" if was_called_by_user else None
    paths = [path for path, *_ in stack.values()]
    # A library may keep a function in a global module, which is no part of the model.
    innermost = next((path for path in reversed(paths) if "G['__import_" not in path), "")
    return dotted(innermost)


def dotted(path: str) -> str:
    """From Dynamo's spelling, such as getattr(L['self'].layers, '0')._modules['mlp']."""
    steps = [key or index or attribute for _, key, index, attribute in _STEP.findall(path)]
    if steps and steps[0] in _WHOLE_MODEL:
        del steps[0]
    return ".".join(step for step in steps if step not in _PLUMBING)


def _source_line(node: fx.Node) -> str | None:
    if not (frames := _FRAME.findall(node.meta.get("stack_trace") or "")):
        return None
    outside = (frame for frame in reversed(frames) if not frame[0].startswith(_LIBRARIES))
    return next((f"{os.path.basename(file)}:{line}" for file, line in outside), "")
