"""For each operator, the ways in which a slice of its inputs gives a slice or a term of its results."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from ..joint import named_arguments, symbols
from ..joint.nodes import Slot, is_constant, op_of, operands, returned_values, value_of
from .sizes import shape_of


class Whole(enum.Enum):
    """A result that every tile gives at its full size."""

    SUM = "the tiles' results add up to it"
    SAME = "any tile's result will do"


@dataclass(frozen=True)
class Way:
    inputs: dict[Slot, int]
    """The dimension at which each operand is sliced. The others are read whole."""
    outputs: tuple[int | Whole, ...]
    is_mean: bool = False
    """The op divides by the number of rows, so a tile's result is weighted by its share of them."""


Rule = Callable[[fx.Node], Iterable[Way]]
RULES: dict[str, Rule] = {}
MEAN, NO_REDUCTION = 1, 0  # Values of a loss's `reduction`.
LEAST_EDGES = 4
"""For each row that they gather or scatter. Every tile of a scatter fills all of those rows."""


def ways(node: fx.Node) -> Iterable[Way]:
    if op_of(node) in RULES:
        return [*RULES[op_of(node)](node), *_along_edges(node)]
    return _pointwise(node) if torch.Tag.pointwise in node.target.tags else ()


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _rank(node: fx.Node) -> int:
    return returned_values(node)[0].dim()


def _first(node: fx.Node) -> Slot:
    return next(iter(operands(node)))


def _named(node: fx.Node, names: str, dim: int) -> dict[Slot, int]:
    return {slot: dim for slot in operands(node) if slot[0] in names.split()}


def _broadcast(node: fx.Node, dim: int, rank: int, names: str | None = None) -> dict[Slot, int]:
    """The operands that are not broadcast along `dim` of a result of this rank."""
    sliced = {}
    for slot, operand in operands(node).items():
        own = dim - rank + _rank(operand)
        if (names is None or slot[0] in names.split()) and own >= 0 and shape_of(value_of(operand))[own] != 1:
            sliced[slot] = own
    return sliced


def _dims(node: fx.Node, rank: int) -> set[int]:
    """The dimensions that an op works along. Naming none means all."""
    given = named_arguments(node).get("dim", named_arguments(node).get("dims"))
    listed = [given] if isinstance(given, int) else given or range(rank)
    return {dim % max(rank, 1) for dim in listed}


@_rule("""_to_copy prims.convert_element_type clone copy alias detach expand prims.fma fill masked_fill where
    full_like zeros_like ones_like native_dropout_backward threshold_backward gelu gelu_backward silu_backward
    elu_backward leaky_relu leaky_relu_backward hardtanh_backward hardswish hardswish_backward mish_backward
    hardsigmoid_backward softplus_backward""")  # Some of these lack the pointwise tag.
def _pointwise(node: fx.Node) -> Iterator[Way]:
    for dim in range(_rank(node)):
        yield Way(_broadcast(node, dim, _rank(node)), (dim,) * len(returned_values(node)))


@_rule("permute t transpose")
def _permutation(node: fx.Node) -> Iterator[Way]:
    rank, given = _rank(node), named_arguments(node)
    order = list(given.get("dims", range(rank)))
    if op_of(node) != "permute" and rank > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    for dim, source in enumerate(order):
        yield Way({_first(node): source % rank}, (dim,))


def _except(node: fx.Node, mixed: Iterable[int], names: str | None = None) -> Iterator[Way]:
    """Ways along each dimension that is not mixed, for operands and results of one rank."""
    for dim in sorted(set(range(_rank(node))) - set(mixed)):
        sliced = dict.fromkeys(operands(node), dim) if names is None else _named(node, names, dim)
        yield Way(sliced, (dim,) * len(returned_values(node)))


@_rule("""_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum flip
    gather scatter scatter_add cat slice slice_backward slice_scatter split split_with_sizes topk sort
    glu glu_backward prims.prepare_softmax_online""")
def _along(node: fx.Node) -> Iterator[Way]:
    if all(_rank(operand) == _rank(node) for operand in operands(node).values()):
        yield from _except(node, _dims(node, _rank(node)))


@_rule("view")
def _as_another_type(node: fx.Node) -> Iterator[Way]:
    """Other views are reshapes, which need no rule."""
    return _except(node, [_rank(node) - 1])


@_rule("constant_pad_nd")
def _padding(node: fx.Node) -> Iterator[Way]:
    padded = {
        _rank(node) - 1 - place // 2 for place, pad in enumerate(named_arguments(node)["pad"]) if pad != 0
    }
    return _except(node, padded)


@_rule("select unbind stack select_backward select_scatter")
def _selection(node: fx.Node) -> Iterator[Way]:
    rank = max(_rank(each) for each in (node, *operands(node).values()))
    (selected,) = _dims(node, rank)

    def place(of: fx.Node, dim: int) -> int:
        return dim - (_rank(of) < rank and dim > selected)

    for dim in range(rank):
        if dim != selected:
            sliced = {slot: place(operand, dim) for slot, operand in operands(node).items()}
            yield Way(sliced, (place(node, dim),) * len(returned_values(node)))


@_rule("sum mean amax amin max min argmax argmin any all prod var std var_mean logsumexp linalg_vector_norm")
def _reduction(node: fx.Node) -> Iterator[Way]:
    if len(operands(node)) > 1:  # max and min of two tensors.
        yield from _pointwise(node)
        return
    rank = _rank(node.args[0])
    reduced = _dims(node, rank)
    for dim in range(rank):
        if dim not in reduced:
            kept = dim if _rank(node) == rank else dim - sum(other < dim for other in reduced)
            yield Way({_first(node): dim}, (kept,) * len(returned_values(node)))
        elif op_of(node) in ("sum", "mean"):
            yield Way({_first(node): dim}, (Whole.SUM,), is_mean=op_of(node) == "mean")


@_rule("mm bmm addmm baddbmm")
def _matmul(node: fx.Node) -> Iterator[Way]:
    *bias, left, right = operands(node)
    rank = _rank(node)
    row, column = rank - 2, rank - 1
    for dim, factors in [(0, (left, right))] * (rank == 3) + [(row, (left,)), (column, (right,))]:
        sliced_bias = _broadcast(node, dim, rank, "self") if bias else {}
        yield Way({**dict.fromkeys(factors, dim), **sliced_bias}, (dim,))
    yield Way({left: column, right: row}, (Whole.SUM,))


@_rule("bitsandbytes.gemm_4bit")
def _packed_product(node: fx.Node) -> Iterator[Way]:
    return _except(node, [_rank(node) - 1], "A")


@_rule("bitsandbytes.int8_vectorwise_quant bitsandbytes.int8_scaled_mm")
def _quantized_rows(node: fx.Node) -> Iterator[Way]:
    """Each row has a scale of its own. Outliers are sought in whole columns."""
    if _rank(node) == 2 and not named_arguments(node).get("threshold"):
        yield Way(_named(node, "A row_stats", 0), (0,) * len(returned_values(node)))


@_rule("embedding")
def _embedding(node: fx.Node) -> Iterator[Way]:
    return _except(node, [_rank(node) - 1], "indices")


@_rule("index _unsafe_index index_put _unsafe_index_put")
def _indexing(node: fx.Node) -> Iterator[Way]:
    """Along the leading dimensions that are not indexed."""
    given = named_arguments(node)
    indexed = [place for place, index in enumerate(given["indices"]) if index is not None]
    # Indices with a gap between them put their dimensions first.
    is_adjacent = indexed[-1] - indexed[0] == len(indexed) - 1
    if is_adjacent and ("values" not in given or _rank(given["values"]) == _indexed_rank(node)):
        for dim in range(indexed[0]):
            yield Way(_named(node, "self values", dim), (dim,))


@_rule("index_select index_add")
def _selecting_rows(node: fx.Node) -> Iterator[Way]:
    return _except(node, _dims(node, _rank(node)), "self source")


def _along_edges(node: fx.Node) -> Iterator[Way]:
    """A gather or a scatter along its index, as when messages are passed over a graph's edges."""
    given, name = named_arguments(node), op_of(node).removeprefix("_unsafe_")
    if name in ("index", "index_put"):
        index, *others = given["indices"]
        is_plain = index is not None and not others and _rank(index) == 1
        if not is_plain or value_of(index).dtype in (torch.bool, torch.uint8):
            return
        dim, sliced = 0, _named(node, "indices values", 0)
    elif name in ("index_select", "index_add", "gather", "scatter_add") and _rank(given["index"]):
        index, (dim,) = given["index"], _dims(node, _rank(node))
        sliced = _named(node, "src source", dim) | _named(node, "index", min(dim, _rank(index) - 1))
    else:
        return
    edges, rows = value_of(index).shape[min(dim, _rank(index) - 1)], value_of(given["self"]).shape[dim]
    if any(map(symbols.is_data_dependent, (edges, rows))):
        return
    if symbols.traced_value(edges) < LEAST_EDGES * symbols.traced_value(rows):
        return
    if name in ("index", "index_select", "gather"):
        yield Way(sliced, (dim,))
    elif given.get("accumulate", True) and is_constant(given["self"]) and given["self"].args[1] == 0:
        is_broadcast = "values" in given and _rank(given["values"]) != _rank(node)
        yield from [Way(sliced, (Whole.SUM,))] * (not is_broadcast)


def _indexed_rank(node: fx.Node) -> int | None:
    """The rank of `self[indices]`, unless an index is a mask."""
    indices = [index for index in named_arguments(node)["indices"] if index is not None]
    if any(value_of(index).dtype in (torch.bool, torch.uint8) for index in indices):
        return None
    return _rank(node.args[0]) - len(indices) + max(map(_rank, indices))


@_rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _row_norm(node: fx.Node) -> Iterator[Way]:
    given, others = named_arguments(node), len(returned_values(node)) - 1
    for dim in range(_rank(given["input"]) - len(given["normalized_shape"])):
        rest = Whole.SUM if "grad_out" in given else dim
        yield Way(_named(node, "grad_out input mean rstd", dim), (dim, *[rest] * others))


@_rule("""convolution native_group_norm avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices
    max_pool3d_with_indices_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    prims._low_memory_max_pool_with_offsets upsample_nearest2d upsample_nearest2d_backward upsample_bilinear2d
    upsample_bilinear2d_backward reflection_pad2d reflection_pad2d_backward""")
def _per_sample(node: fx.Node) -> Iterator[Way]:
    if _rank(node) >= 3:
        yield Way(_named(node, "self input grad_output indices", 0), (0,) * len(returned_values(node)))


@_rule("prims._low_memory_max_pool_offsets_to_indices")
def _pool_offsets(node: fx.Node) -> Iterator[Way]:
    yield Way({_first(node): 0}, (0,))


@_rule("convolution_backward native_group_norm_backward")
def _per_sample_backward(node: fx.Node) -> Iterator[Way]:
    yield Way(_named(node, "grad_output grad_out input mean rstd", 0), (0, Whole.SUM, Whole.SUM))


@_rule("_native_batch_norm_legit_no_training native_batch_norm_backward")
def _frozen_batch_norm(node: fx.Node) -> Iterator[Way]:
    """In training it mixes the rows."""
    given = named_arguments(node)
    if not given.get("train"):
        rest = Whole.SUM if "grad_out" in given else Whole.SAME
        yield Way(_named(node, "grad_out input", 0), (0, rest, rest))


@_rule("nll_loss_forward nll_loss2d_forward")
def _likelihood(node: fx.Node) -> Iterator[Way]:
    """`prepare` takes the reduction out, since the backward needs the total weight before any tile."""
    if named_arguments(node)["reduction"] == NO_REDUCTION:
        for dim in range(_rank(node)):
            yield Way({("self", 0): _past_classes(dim), ("target", 0): dim}, (dim, Whole.SAME))


@_rule("nll_loss_backward nll_loss2d_backward")
def _likelihood_backward(node: fx.Node) -> Iterator[Way]:
    per_row = "grad_output" if named_arguments(node)["reduction"] == NO_REDUCTION else ""
    for dim in range(_rank(node) - 1):
        sliced = {("self", 0): _past_classes(dim), **_named(node, f"target {per_row}", dim)}
        yield Way(sliced, (_past_classes(dim),))


def _past_classes(dim: int) -> int:
    """A dimension of the labels as one of the scores, whose second is the classes."""
    return dim + (dim > 0)


@_rule("""mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits""")
def _elementwise_loss(node: fx.Node) -> Iterator[Way]:
    rank = max(map(_rank, operands(node).values()))
    is_mean = named_arguments(node)["reduction"] == MEAN
    for dim in range(rank):
        sliced = _broadcast(node, dim, rank)
        if ("self", 0) in sliced:
            yield Way(sliced, (dim if _rank(node) else Whole.SUM,), is_mean)


@_rule("""_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward""")
def _attention(node: fx.Node) -> Iterator[Way]:
    """Along the batch and the heads. Without dropout the results past the second hold nothing per row."""
    given, values = named_arguments(node), returned_values(node)
    is_backward = "grad_out" in given or "grad_out_" in given
    if given.get("return_debug_mask") or _rank(given["query"]) != 4:
        return
    for dim in (0, 1):
        sliced = _named(node, "grad_out grad_out_ query key value out logsumexp", dim)
        mask = _broadcast(node, dim, 4, "attn_mask attn_bias")
        outputs = (dim if is_backward or place < 2 else Whole.SAME for place in range(len(values)))
        yield Way({**sliced, **mask}, tuple(outputs))
