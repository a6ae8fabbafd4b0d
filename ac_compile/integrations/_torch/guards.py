"""Changing Dynamo's graph: a guard of our own that reads its inputs' values, and new example values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake, maybe_get_fake_mode
from torch.utils._python_dispatch import _disable_current_modes


def can_guard(placeholder: fx.Node, value: Any) -> bool:
    """Not in the parts that DDP cuts a graph into, whose inputs are fake, and no variables of the frame."""
    return getattr(placeholder.meta.get("grapharg"), "source", None) is not None and not is_fake(value)


def run_on_examples(node: fx.Node) -> None:
    """After it, or something that it reads, has been changed."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["example_value"])
    run = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
    with maybe_get_fake_mode(node.meta["example_value"]), enable_python_dispatcher():
        node.meta["example_value"] = run(*args, **kwargs)


def add_guard(placeholders: Sequence[fx.Node], holds: Callable[[list[Any]], bool], reason: str) -> None:
    """Dynamo will compile the frame again for a call in which `holds` is false of these inputs."""
    names = (node.meta["grapharg"].source.name for node in placeholders)
    read = compile(f"[{', '.join(names)}]", "<ac_compile guard>", "eval")

    def install(builder: Any, _: Any) -> None:
        known = {**_get_closure_vars(), "G": builder.scope["G"]}

        def check(variables: Any) -> bool:
            with _disable_current_modes():
                return holds(eval(read, known, {"L": variables}))

        builder.guard_manager.root.add_epilogue_lambda_guard(check, [reason], None)

    TracingContext.get().guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))
