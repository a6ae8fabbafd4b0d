"""The sizes that may change between calls, and what Dynamo's shape environment knows of each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import sympy
import torch
from torch import fx
from torch._guards import TracingContext
from torch.fx.experimental import symbolic_shapes

from .ops import all_nodes, name_of, tensors_of
from .symbols import as_sympy, binds_unbacked, symbols_in

_NO_BOUND = 2**62  # torch gives a selection from a dynamic size the largest int64 as its bound.


@dataclass(frozen=True)
class Bound:
    """These data-dependent sizes add up to `total` at most."""

    parts: tuple[sympy.Symbol, ...]
    total: sympy.Expr


@dataclass(frozen=True)
class Dimension:
    """A size that may change between calls."""

    symbol: sympy.Symbol
    hint: int | None
    """Its value in the call being compiled. None if it depends on data."""
    lowest: int
    highest: int | None
    declared: bool
    """The user gave both ends of its range, and a tighter guard would be an error."""
    shape_env: Any
    bounds: tuple[Bound, ...] = ()
    """What the graph knows of it, if it depends on data."""

    def guard(self, low: int, high: int) -> None:
        """Makes Dynamo compile again outside this range."""
        # Squared, a range of one size does not turn the symbol into a constant, which mark_dynamic forbids.
        above = sympy.Ge(self.symbol**2, low**2) if low == high else sympy.Ge(self.symbol, low)
        for condition in (above, sympy.Le(self.symbol, high)):
            # For one that is false, Dynamo would guard on the opposite.
            holds = self.shape_env.evaluate_expr(condition)
            assert holds, f"A plan for sizes {low} to {high} was made for a call of size {self.hint}."


def dimensions(graph: fx.Graph) -> list[Dimension]:
    """Every integer symbol in the sizes of a graph's tensors, those of its subgraphs included."""
    nodes = list(all_nodes(graph))
    envs: dict[sympy.Symbol, Any] = {}
    for tensor in (tensor for node in nodes for tensor in tensors_of(node)):
        for size in (size for size in tensor.shape if isinstance(size, torch.SymInt)):
            envs.update(dict.fromkeys(size.node.expr.free_symbols, size.node.shape_env))
    known = [bound for node in filter(binds_unbacked, nodes) for bound in _selected(node)]
    for shape_env in dict.fromkeys(envs.values()):
        _allow_guards_on_unbounded(shape_env)
        known += _asserted(shape_env)
    return [_dimension(symbol, envs[symbol], known) for symbol in sorted(envs, key=str)]


def _dimension(symbol: sympy.Symbol, shape_env: Any, known: list[Bound]) -> Dimension:
    ends, hint = shape_env.var_to_range[symbol], hints_of(shape_env).get(symbol)
    return Dimension(
        symbol,
        hint=None if hint is None else int(hint),
        lowest=int(max(ends.lower, 0)),
        highest=None if ends.upper >= _NO_BOUND else int(ends.upper),
        declared=symbol in _declared_symbols(shape_env),
        shape_env=shape_env,
        bounds=tuple(bound for bound in known if symbol in bound.parts),
    )


def _selected(node: fx.Node) -> Iterator[Bound]:
    """A selection is no longer than its mask, or its source. torch notes that only for static sizes."""
    given = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    name = name_of(node.target)
    if name == "index":
        sources = [tensor for tensor in given[1:] if tensor.dtype == torch.bool][:1]
    else:
        sources = given if any(word in name for word in ("nonzero", "masked_select", "unique")) else []
    if sources:
        aligned = zip_longest(*([*map(as_sympy, tensor.shape)][::-1] for tensor in sources), fillvalue=1)
        total = sympy.Mul(*(next((size for size in sizes if size != 1), 1) for sizes in aligned))
        for symbol in sorted(set(symbols_in(node.meta["val"])) - set(symbols_in(given)), key=str):
            yield Bound((symbol,), total)


def _asserted(shape_env: Any) -> Iterator[Bound]:
    """From the checks that run with the graph: a split's, a slice's, and the user's `torch._check`."""
    checks = (check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks)
    for relation in (term for check in checks for term in sympy.And.make_args(shape_env.replace(check))):
        if isinstance(relation, sympy.Eq) and isinstance(relation.lhs, sympy.Expr):
            excesses = [relation.lhs - relation.rhs, relation.rhs - relation.lhs]
        else:
            excesses = [relation.lts - relation.gts] if hasattr(relation, "lts") else []
        for excess in map(sympy.expand, excesses):
            terms = {
                term: factor
                for term, factor in excess.as_coefficients_dict().items()
                if term.is_Symbol and term not in hints_of(shape_env) and factor >= 1
            }
            if terms and all(shape_env.var_to_range[term].lower >= 0 for term in terms):
                total = sum(factor * term for term, factor in terms.items()) - excess
                yield Bound(tuple(sorted(terms, key=str)), total)


def hints_of(shape_env: Any) -> Mapping[sympy.Symbol, Any]:
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val


def declared_ranges() -> str:
    """The ranges that the user marked in the frame being compiled. torch's cache keys leave them out."""
    context = TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    if not shape_env:
        return "[]"
    _allow_guards_on_unbounded(shape_env)  # Code from the cache brings its guards, and is not planned again.
    declared = sorted(_declared_symbols(shape_env), key=str)
    return str([(symbol, shape_env.var_to_range[symbol]) for symbol in declared])


def fix_batch_size() -> bool:
    """Of the frame being compiled, if Dynamo made it a symbol unasked. Whether there was one to fix."""
    shape_env = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    for tracked in shape_env.tracked_fakes or ():  # type: ignore[union-attr]
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or []
        is_automatic = len(constraints) > 1 and getattr(constraints[0], "warn_only", False)
        if is_automatic:
            symbolic_shapes.guard_int(tracked.fake.shape[0])
            return True
    return False


def _allow_guards_on_unbounded(shape_env: Any) -> None:
    """No plan holds up to an infinite `max`, so such a size is treated as if it were marked with no range.

    The constraints belong to the frame being compiled. Its `min` is in the symbol's range already.
    """
    contexts = [tracked.symbolic_context for tracked in shape_env.tracked_fakes or ()]
    for context in contexts:
        contexts += (getattr(context, "inner_contexts", None) or {}).values()  # A tensor subclass's.
        constraints = getattr(context, "constraint_sizes", None) or []
        for place, constraint in enumerate(constraints):
            if _is_strict(constraint) and constraint.vr.upper >= _NO_BOUND:
                constraints[place] = symbolic_shapes.RelaxedUnspecConstraint(warn_only=False)


def _declared_symbols(shape_env: Any) -> set[sympy.Symbol]:
    declared: set[sympy.Symbol] = set()
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            if _is_strict(constraint) and isinstance(size, torch.SymInt):
                declared |= size.node.expr.free_symbols
    return declared


def _is_strict(constraint: Any) -> bool:
    return isinstance(constraint, symbolic_shapes.StrictMinMaxConstraint)
