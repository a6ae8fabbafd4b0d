"""Which operators' results are kept rather than recomputed."""

from __future__ import annotations

import difflib
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from ._torch.operators import Operator, OperatorFamily, all_operator_names, is_always_decomposed
from .invocation import Invocation

Policy = Callable[..., bool | CheckpointPolicy]
PolicyLike = Policy | Iterable[Operator | OperatorFamily | str]

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm"}
# Matched by name, because other libraries register their kernels only if and when they are imported.
_ATTENTION_WORDS = ("attention", "flash_fwd", "flash_attn")

_spelling = functools.cache(str)


def keep_matmuls_and_attention(op: Operator, /, *args: Any, **kwargs: Any) -> bool:
    return _is_matmul_or_attention(op)


@functools.cache
def _is_matmul_or_attention(op: Operator) -> bool:
    namespace, _, name = op.name().partition(".")[0].rpartition("::")
    return (namespace == "aten" and name in _MATMULS) or any(word in name for word in _ATTENTION_WORDS)


class KeepListed:
    """Holds names rather than operators, which do not pickle."""

    def __init__(self, overloads: frozenset[str]) -> None:
        self.overloads = overloads

    def __call__(self, op: Operator, /, *args: Any, **kwargs: Any) -> bool:
        return _spelling(op) in self.overloads

    def __reduce__(self) -> tuple[Any, ...]:
        return _keep_listed, (self.overloads,)


@functools.cache  # Dynamo tells policies apart by identity, and would compile each block anew.
def _keep_listed(overloads: frozenset[str]) -> KeepListed:
    return KeepListed(overloads)


def as_policy(policy: PolicyLike | None) -> Policy | None:
    """None, in and out, keeps nothing."""
    if isinstance(policy, (str, Operator, OperatorFamily)):
        policy = [policy]
    if policy is None or callable(policy):
        return policy
    if not isinstance(policy, Iterable):
        raise TypeError(
            f"{policy!r} is not a policy. Pass a list of operators or their names, or a function "
            "(op, *args, **kwargs) that returns True for the operators to keep."
        )
    overloads = frozenset(overload for entry in policy for overload in _overloads_named(_name_of(entry)))
    return _keep_listed(overloads) if overloads else None


def keeps(policy: Policy, invocation: Invocation) -> bool:
    answer = policy(invocation.op, *invocation.args, **invocation.kwargs)
    return answer if isinstance(answer, bool) else _as_tag(answer, invocation.op) not in _RECOMPUTE


def tagging_contexts(policy_like: PolicyLike) -> Any:
    """The `context_fn` through which a policy becomes tags under `torch.compile`."""
    policy = as_policy(policy_like)

    def tag(context: Any, op: Operator, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        return _as_tag(policy is not None and policy(op, *args, **kwargs), op)

    return create_selective_checkpoint_contexts(tag)


def _as_tag(answer: object, op: Operator) -> CheckpointPolicy:
    if isinstance(answer, CheckpointPolicy):
        return answer
    if answer not in (True, False):
        raise ValueError(  # Inside `a @ b`, PyTorch would swallow a TypeError.
            f"The policy answered {answer!r} for {op}. It must return True to keep the result, "
            "False to recompute it, or a CheckpointPolicy."
        )
    return CheckpointPolicy.MUST_SAVE if answer else CheckpointPolicy.PREFER_RECOMPUTE


def _name_of(entry: object) -> str:
    if not isinstance(entry, (str, Operator, OperatorFamily)):
        raise TypeError(
            f"{entry!r} is not an operator. A policy lists operators such as torch.ops.aten.mm.default, "
            "or names such as 'aten.mm'; ac_compile.list_operators shows those that a function runs."
        )
    return str(entry).removeprefix("torch.ops.").replace("::", ".")


@functools.cache
def _overloads_named(name: str) -> tuple[str, ...]:
    """`name` is one overload or a family of them, with or without `aten.`."""
    known = all_operator_names()
    spellings = {name, f"aten.{name}"}
    overloads = tuple(overload for overload in known if spellings & {overload, _family(overload)})
    if not overloads:
        raise ValueError(
            f"There is no operator named {name!r}. The nearest are: {', '.join(_nearest(name, known))}. "
            "A custom operator exists only once its library is imported."
        )
    if all(is_always_decomposed(overload) for overload in overloads if not overload.endswith("out")):
        warnings.warn(
            f"Keeping {name!r} has no effect: PyTorch splits it into other operators before a policy "
            "sees it. List those instead; ac_compile.list_operators shows them.",
            stacklevel=2,
        )
    return overloads


def _family(overload: str) -> str:
    return overload.rpartition(".")[0]


def _nearest(name: str, known: list[str]) -> list[str]:
    candidates = set(known) if name.count(".") > 1 else set(map(_family, known))
    return difflib.get_close_matches(name if "." in name else f"aten.{name}", candidates, n=3, cutoff=0)
