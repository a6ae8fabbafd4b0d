"""Where in the user's program a tensor comes from."""

from __future__ import annotations

import operator
import re
from pathlib import PurePath

from torch import fx

from .._torch import ops

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_STEP = re.compile(r"""\[['"]?([^\]'"]+)['"]?\]|\.([^.\[]+)""")


def op_name(node: fx.Node) -> str:
    while node.target is operator.getitem:
        node = node.args[0]
    if node.op == "placeholder":
        return "incoming gradient" if "tangents" in node.name else "copy of an input"
    return ops.name_of(node.target)


def module_name(node: fx.Node) -> str:
    """The innermost module's dotted path, from Dynamo's spelling: L['self']._modules['layers'][0]."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = next(reversed(stack.values()))[0]
    steps = [index or attribute for index, attribute in _STEP.findall(path)]
    return ".".join(step for step in steps[1:] if step not in ("_modules", "_orig_mod"))


def source_line(node: fx.Node) -> str:
    """The innermost frame outside torch itself, as file:line."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if "torch" not in PurePath(frame[0]).parts]
    return next((f"{PurePath(file).name}:{line}" for file, line in reversed(outside or frames)), "")
