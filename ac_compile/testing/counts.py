"""Counting the ops in the forward and backward graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..graph import compile_eagerly, run_as_it_is
from ..joint import ops
from ..partitioner import Partitioner
from .steps import fresh_caller, isolated, run_backward


def count_ops(
    gm: fx.GraphModule,
    args: Sequence[Any],
    *,
    op: Any = None,
    freq: int | Sequence[int] | None = None,
    freq_ge: int | Sequence[int] | None = None,
) -> Callable[..., Any]:
    """A `fw_compiler` or `bw_compiler` for `aot_autograd` that checks op counts, and then runs the graph.

    Args:
        gm: The graph, from `aot_autograd`.
        args: Its inputs, from `aot_autograd`.
        op: An overload, a packet, or a list of them. A replayed random op counts as that op.
        freq: The exact count, or a list of them.
        freq_ge: The least count, in place of `freq`.

    Raises:
        AssertionError: If a count differs.

    Example:
        >>> from functools import partial
        >>> fw_compiler = partial(ac_compile.testing.count_ops, op=torch.ops.aten.mm.default, freq=1)
    """
    if (freq is None) == (freq_ge is None):
        raise TypeError(f"count_ops got freq={freq!r} and freq_ge={freq_ge!r}. Give exactly one of them.")
    wanted, counts = _as_list(op), _as_list(freq_ge if freq is None else freq)
    if not wanted or len(wanted) != len(counts):
        raise ValueError(
            f"count_ops got {len(wanted)} ops and {len(counts)} counts. Give one count for each op."
        )
    if problems := _mismatches(gm, list(zip(wanted, counts, strict=True)), at_least=freq is None):
        raise AssertionError(f"Wrong op counts: {problems}")
    return run_as_it_is(gm, args)


def assert_op_counts(
    function: Callable[..., Any],
    /,
    *args: Any,
    forward: Mapping[Any, int] | None = None,
    backward: Mapping[Any, int] | None = None,
    partition_fn: Callable[..., Any] | None = None,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> None:
    """Compiles `function` as one graph, runs a step, and checks the op counts of each pass.

    Args:
        function: What to compile.
        *args: Its arguments.
        forward: `{op: count}` for the forward.
        backward: The same for the backward.
        partition_fn: By default, `Partitioner()`.
        decompositions: As for `aot_autograd`.

    Raises:
        AssertionError: If a count differs, or a pass was never compiled.

    Example:
        >>> x = torch.randn(4, 4, requires_grad=True)
        >>> ac_compile.testing.assert_op_counts(lambda x: x @ x, x, backward={torch.ops.aten.mm: 2})
    """
    expected = {name: counts for name, counts in (("forward", forward), ("backward", backward)) if counts}
    if not expected:
        raise TypeError("assert_op_counts has nothing to check. Give forward= or backward=, as {op: count}.")
    graphs: dict[str, fx.GraphModule] = {}

    def keeping(name: str) -> Callable[..., Any]:
        return lambda module, inputs: run_as_it_is(graphs.setdefault(name, module), inputs)

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compilers = {"fw_compiler": keeping("forward"), "bw_compiler": keeping("backward")}
        return compile_eagerly(
            module, inputs, partition_fn or Partitioner(), decompositions=decompositions, **compilers
        )

    with isolated(function, args) as copies:
        run_backward(torch.compile(fresh_caller(function), backend=backend, fullgraph=True)(*copies))
    for name, counts in expected.items():
        if name not in graphs:
            raise AssertionError(
                f"The {name} compiler was never called. Does an input or a parameter require grad?"
            )
        if problems := _mismatches(graphs[name], list(counts.items()), at_least=False):
            raise AssertionError(f"Wrong op counts in the {name} graph: {problems}")


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _mismatches(module: fx.GraphModule, expected: list[tuple[Any, int]], at_least: bool) -> str:
    present = Counter(ops.operator_of(node) for node in module.graph.nodes if node.op == "call_function")
    problems = []
    for op, count in expected:
        if not callable(op):
            raise TypeError(f"op={op!r} is not an operator. Give one such as torch.ops.aten.mm.default.")
        if type(count) is not int or count < 0:
            raise ValueError(f"The count for {op} is {count!r}. Give a whole number, 0 or more.")
        found = sum(
            n for target, n in present.items() if op in (target, getattr(target, "overloadpacket", None))
        )
        if found < count or (found > count and not at_least):
            problems.append(f"{op}: expected {'at least ' * at_least}{count}, found {found}")
    listing = ", ".join(f"{n} x {target}" for target, n in present.items() if ops.is_operator(target))
    return f"{'; '.join(problems)}. The graph has {listing or 'no ops'}." if problems else ""
