"""Makes the working copy of a joint graph, spelled so that the rules can follow its rows."""

from __future__ import annotations

import torch
from torch import fx

from ..joint import aot, kinds, named_arguments, nodes, ops, passes, symbols, tags
from ..joint.nodes import op_of, value_of
from . import _torch
from .builder import Builder
from .one_hots import counts_up, sum_from_labels
from .rules import MEAN, NO_REDUCTION
from .sizes import STAYS_WHOLE, is_computable, is_dense, shape_of
from .slicings import MOST_DROPPED_ROWS, is_reshape

aten = torch.ops.aten
_FILLS = {"zeros": 0, "new_zeros": 0, "zeros_like": 0, "ones": 1, "new_ones": 1, "ones_like": 1}


def copy_in_passes(graph: fx.Graph, num_fwd_outputs: int) -> fx.Graph:
    """A copy in the order inputs, forward, backward, writes, with every node's pass tagged."""
    backward = passes.backward_nodes(list(graph.nodes), aot.outputs_of(graph)[:num_fwd_outputs])

    def stage(node: fx.Node) -> int:
        if node.op in ("placeholder", "output"):
            return 0 if node.op == "placeholder" else 4
        return 3 if ops.is_mutating(node.target) else 2 if node in backward else 1

    copy, copies = _torch.copied(graph, sorted(graph.nodes, key=stage))
    for node in graph.nodes:
        if stage(node) in (1, 2) and not aot.is_bound_to_its_pass(node):
            aot.set_pass(copies[node], node in backward)
    return copy


def respell(builder: Builder) -> None:
    for node in list(builder.graph.nodes):
        if op_of(node) and not tags.is_binding(node):
            _skip_views(node)
    for node in list(builder.graph.nodes):
        if rewrite := _RESPELLINGS.get(op_of(node)):
            builder.place_before(node)
            builder.imitate(node)
            rewrite(builder, node)
    remove_unused(builder.graph)
    _pin_raw_storages(builder.graph)
    _pin_batch_statistics(builder.graph)


def remove_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and kinds.is_movable(node):
            graph.erase_node(node)


def _skip_views(node: fx.Node) -> None:
    """Fewer views mean fewer nodes in a tile, and rows that are not tied to a passing shape."""
    if not ops.is_view(node) or not nodes.is_tensor(node) or op_of(node) == "as_strided":
        return
    source = node.args[0]
    if op_of(node) in ("view", "_unsafe_view") and is_reshape(node) and _is_plain_reshape(source):
        node.update_arg(0, source := source.args[0])
    elif op_of(node) == op_of(source) == "t" and not tags.is_binding(source):
        source = source.args[0]
    is_idle = is_reshape(node) or op_of(node) in ("alias", "detach", "expand") or source is not node.args[0]
    if is_idle and _layout(node) == _layout(source):
        node.replace_all_uses_with(source, delete_user_cb=lambda user: user.op != "output")


def _is_plain_reshape(node: fx.Node) -> bool:
    is_view = op_of(node) in ("view", "_unsafe_view") and is_reshape(node)
    return is_view and is_dense(value_of(node.args[0])) and not tags.is_binding(node)


def _layout(node: fx.Node) -> list[tuple[object, object]]:
    tensor = value_of(node)
    strides = map(symbols.expression, tensor.stride())
    return [(size, size != 1 and stride) for size, stride in zip(shape_of(tensor), strides, strict=True)]


def _pin_raw_storages(graph: fx.Graph) -> None:
    """`as_strided` sees the storage behind its input, which joined tiles may lay out in another way."""
    for node in graph.nodes:
        if op_of(node).startswith("as_strided") and not is_reshape(node):
            nodes.producer(ops.base_of(node.args[0])).meta[STAYS_WHOLE] = True


def _pin_batch_statistics(graph: fx.Graph) -> None:
    """BatchNorm's input is read whole in any case, and a slice of its channels does not vectorise.

    Summed in another order, the statistics would also round differently, which flips ReLUs downstream.
    """
    for node in graph.nodes:
        if op_of(node) == "var_mean" and 0 in (named_arguments(node).get("dim") or ()):
            source = ops.base_of(node.args[0])
            if op_of(source) == "prims.convert_element_type":
                source = ops.base_of(source.args[0])
            node.meta[STAYS_WHOLE] = nodes.producer(source).meta[STAYS_WHOLE] = True


def _size_from_inputs(builder: Builder, node: fx.Node) -> None:
    """Asking a tensor for its size would need it whole."""
    size = value_of(node)
    if node.args[0].op != "placeholder" and isinstance(size, torch.SymInt) and is_computable(size):
        found = builder.size(symbols.expression(size))
        if isinstance(found, fx.Node):
            node.replace_all_uses_with(found)


def _fill(builder: Builder, node: fx.Node) -> None:
    value = value_of(node)
    if value.layout == torch.strided and all(map(is_computable, value.shape)) and is_dense(value):
        node.replace_all_uses_with(builder.full(shape_of(value), _FILLS[op_of(node)], value))


def _padding(builder: Builder, node: fx.Node) -> None:
    """A few constant rows joined to the end, as Inductor aligns a matmul, are a padding."""
    given, rank = named_arguments(node), value_of(node).dim()
    if len(given["tensors"]) != 2 or not nodes.is_constant(given["tensors"][1]):
        return
    (source, filler), dim = given["tensors"], given["dim"] % rank
    is_alike = all(
        (value_of(n).dim(), value_of(n).dtype) == (rank, value_of(node).dtype) for n in (source, filler)
    )
    if is_alike and isinstance(added := shape_of(value_of(filler))[dim], int) and added <= MOST_DROPPED_ROWS:
        pad = [0] * (2 * (rank - dim) - 1) + [added]
        padded = builder.contiguous(builder.call(aten.constant_pad_nd.default, source, pad, filler.args[1]))
        if _layout(padded) == _layout(node):
            node.replace_all_uses_with(padded)


def _likelihood_by_rows(builder: Builder, node: fx.Node) -> None:
    """The total weight comes from the labels alone, so that a tile's gradient need not wait for the rest."""
    given, call = named_arguments(node), builder.call
    if given["reduction"] == NO_REDUCTION or value_of(given["self"]).dim() < 2:
        return
    dtype = value_of(given["self"]).dtype
    wide = torch.promote_types(dtype, torch.float32)
    weights = call(aten.ne.Scalar, given["target"], given["ignore_index"])
    if given["weight"] is not None:
        labels = call(aten.mul.Tensor, builder.cast(given["target"], torch.int64), weights)
        weights = call(aten.mul.Tensor, call(aten.index.Tensor, given["weight"], [labels]), weights)
    total = call(aten.sum.default, weights, dtype=wide)
    rows = builder.element(builder.call_like(node, {"reduction": NO_REDUCTION}), 0)
    loss = call(aten.sum.default, rows, dtype=wide)
    loss = call(aten.div.Tensor, loss, total) if given["reduction"] == MEAN else loss
    for index, result in nodes.results(node):
        result.replace_all_uses_with(builder.cast((loss, total)[index], dtype))


def _pick_by_rows(builder: Builder, node: fx.Node) -> None:
    """`x[arange(n), labels]` and its derivative, as a gather and a scatter."""
    given, call = named_arguments(node), builder.call
    shape = shape_of(value_of(given["self"]))
    if not _picks_one_in_each_row(given, shape):
        return
    labels = builder.reshape(given["indices"][1], [shape[0], 1])
    from_the_end = call(aten.add.Tensor, labels, builder.size(shape[1]))
    labels = call(aten.where.self, call(aten.lt.Scalar, labels, 0), from_the_end, labels)
    if "values" in given:
        scatter = aten.scatter_add.default if given["accumulate"] else aten.scatter.src
        result = call(scatter, given["self"], 1, labels, builder.reshape(given["values"], [shape[0], 1]))
    else:
        result = builder.reshape(call(aten.gather.default, given["self"], 1, labels), shape[:1])
    if _layout(result) == _layout(node):
        node.replace_all_uses_with(result)


def _picks_one_in_each_row(given: dict, shape: list) -> bool:
    per_row = [*given["indices"], given.get("values", given["indices"][0])]
    if len(shape) != 2 or len(given["indices"]) != 2 or None in per_row:
        return False
    rows, labels = given["indices"]
    scores = value_of(given["self"])
    return (
        counts_up(rows, shape[0])
        and all(map(is_computable, scores.shape))
        and (value_of(labels).dtype, value_of(labels).device) == (torch.int64, scores.device)
        and all(shape_of(value_of(each)) == shape[:1] for each in per_row)
    )


_RESPELLINGS = {
    "cat": _padding,
    "sum": sum_from_labels,
    **dict.fromkeys(_FILLS, _fill),
    **dict.fromkeys(("sym_size", "sym_numel"), _size_from_inputs),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _likelihood_by_rows),
    **dict.fromkeys(("index", "index_put"), _pick_by_rows),
}
