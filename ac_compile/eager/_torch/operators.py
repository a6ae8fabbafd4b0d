"""What an operator does, from its schema and tags, with the corrections that those need."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch._library import custom_ops, simple_registry
from torch._ops import OpOverload, OpOverloadPacket

Operator = OpOverload
OperatorFamily = OpOverloadPacket

# These update running statistics with no mark in the schema and no new version.
_BATCH_NORMS = {
    "aten::native_batch_norm",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
}
# Collectives, which every rank must run alike, and the profiler's markers.
_EFFECTFUL_NAMESPACES = ("c10d", "_c10d", "_dtensor", "symm_mem", "fsdp", "profiler")
_LIBRARY_RNNS = {"aten::_cudnn_rnn", "aten::miopen_rnn"}
_UNREPEATABLE = {
    # Its result is a generator's state, which cuDNN goes on to change.
    "aten::_cudnn_init_dropout_state",
    # They read beyond the elements of their operand.
    "aten::as_strided_copy",
    "aten::as_strided_scatter",
    "aten::_reshape_alias_copy",
    # They swap a storage, or change its size.
    "aten::set_",
    "aten::resize_",
    "aten::resize_as_",
    "aten::_resize_output_",
    "inductor::resize_storage_bytes_",
    # Autograd saves `noise` before they fill it.
    "aten::rrelu_with_noise",
    "aten::rrelu_with_noise_",
}
# Marked as writes, but nobody needs what was there before, or nothing is written.
_HARMLESS_WRITES = {
    ("aten::rrelu_with_noise", "noise"),
    ("aten::rrelu_with_noise_", "noise"),
    ("aten::record_stream", "self"),
}
_UNDECLARED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}
_DISTRIBUTIONS = (
    "bernoulli",
    "uniform",
    "normal",
    "random",
    "exponential",
    "geometric",
    "cauchy",
    "log_normal",
)
_OVERWRITES = {f"aten::{name}_" for name in ("copy", "fill", "zero", *_DISTRIBUTIONS)}
_SCATTERS = {"aten::index_copy_", "aten::index_put_", "aten::scatter_"}
# Autograd and subclasses issue these for their own ends, in numbers that vary.
_BOOKKEEPING = {"aten::detach", "prim::device", "prim::layout"}


@dataclass(frozen=True)
class Traits:
    """An operator's behaviour. The defaults describe a higher-order operator, whose body is hidden."""

    parameters: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    repeatable: bool = False
    has_effect: bool = False
    is_view: bool = False
    is_bookkeeping: bool = False
    is_higher_order: bool = True
    may_draw: bool = False
    ignores_values: bool = False
    """Its result depends on the layout of its operands alone, as with `zeros_like`."""
    leaves_uninitialized: bool = False
    overwrites: bool = False
    """It sets every element that it writes, without reading it."""
    scatters: bool = False
    """It puts its last tensor's elements at the places that an index names."""
    bumps_version_first: bool = False
    tracks_statistics: bool = False
    """It is a batch norm, whose writes autograd does not notice."""
    keeps_dropout_state: bool = False
    """In a buffer of the library's own, which cannot be rewound."""
    returns_new: bool = True

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What was passed for a parameter: None if it was left at its default, or does not exist."""
        if name not in self.parameters:
            return None
        position = self.parameters.index(name)
        return args[position] if position < len(args) else kwargs.get(name)


@functools.cache
def traits_of(op: Any) -> Traits:
    if not isinstance(op, OpOverload):
        return Traits()
    schema, name = op._schema, op._schema.name
    written = tuple(argument.name for argument in schema.arguments if _is_written(op, argument))
    allocates = name.startswith(("aten::empty", "aten::new_empty"))
    mimics = name.startswith("aten::new_") or (op.namespace == "aten" and name.endswith("_like"))
    return Traits(
        parameters=tuple(argument.name for argument in schema.arguments),
        written=written,
        repeatable=name not in _UNREPEATABLE and not _has_effect(op),
        has_effect=_has_effect(op),
        is_view=not written and op.namespace == "aten" and (op.is_view or name in _UNDECLARED_VIEWS),
        is_bookkeeping=name in _BOOKKEEPING,
        is_higher_order=False,
        # Nothing obliges a custom operator to say that it draws.
        may_draw=op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags,
        ignores_values=mimics and sum(str(argument.type) == "Tensor" for argument in schema.arguments) == 1,
        leaves_uninitialized=allocates,
        overwrites=name in _OVERWRITES or (op.namespace == "aten" and written == ("out",)),
        scatters=name in _SCATTERS,
        bumps_version_first=op.name().removesuffix(".default") in custom_ops.OPDEFS,
        tracks_statistics=name in _BATCH_NORMS,
        keeps_dropout_state=name in _LIBRARY_RNNS,
        returns_new=any(r.alias_info is None and "Tensor" in str(r.type) for r in schema.returns),
    )


def _is_written(op: OpOverload, argument: torch.Argument) -> bool:
    name = op._schema.name
    if op.namespace == "c10d":  # Its schemas mark no writes.
        return "Tensor" in str(argument.type) and not argument.name.startswith("input")
    if name in _BATCH_NORMS and argument.name.startswith("running_"):
        return True
    declared = argument.alias_info is not None and argument.alias_info.is_write
    return declared and (name, argument.name) not in _HARMLESS_WRITES


def _has_effect(op: OpOverload) -> bool:
    declared = simple_registry.singleton.find(op.name()).effect.effect
    return declared is not None or op.namespace.startswith(_EFFECTFUL_NAMESPACES)


def all_operator_names() -> list[str]:
    """Every registered overload, spelled as `str(op)` spells it: `aten.mm.default`."""
    names = torch._C._dispatch_get_all_op_names()
    return [(name if "." in name else f"{name}.default").replace("::", ".") for name in names]


def is_always_decomposed(overload: str) -> bool:
    """Whether autograd splits this overload into others before a dispatch mode can see it."""
    name = overload.replace(".", "::", 1).removesuffix(".default")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    own_kernels = ("CompositeExplicitAutograd", "CPU", "CUDA", "MPS", "XPU")
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, own_kernels))
