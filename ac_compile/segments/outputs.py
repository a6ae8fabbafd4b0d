"""Which outputs of a graph may go without a gradient, and which is the loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from ..graph import Pick
from ..graph.describe import tensor_infos
from ..graph.frontiers import Frontiers
from ..joint import Tags, aot, base_of, ops, symbols
from ..joint.kinds import Nature, is_random, nature_of
from ..joint.passes import descendants
from ..lift.facts import Facts
from ..plan import format_bytes
from ..planner import Kind
from ._torch.kept import Kept, example_of, parts_of

_LOSS_WORDS = ("loss", "entropy", "kl_div")
# A returned tensor is worth a note if it is this much of the peak.
NOTABLE_SHARE = 0.2


def scalar_outputs(kept: Kept) -> list[int]:
    values = map(example_of, kept.outputs)
    return [index for index, value in enumerate(values) if _is_differentiable(value) and not value.dim()]


def returns_loss(kept: Kept) -> bool:
    """A scalar at a graph break may be a mere statistic, so there it has to come from a loss function."""
    names = (ops.name_of(node.target) for node in kept.module.graph.nodes if node.op == "call_function")
    has_loss_function = any(word in name for name in names for word in _LOSS_WORDS)
    return bool(scalar_outputs(kept)) and (kept.ends_frame or has_loss_function)


def detachable_outputs(kept: Kept) -> frozenset[int]:
    """Those with memory of their own: autograd has to know of a write through an alias."""
    outputs = list(map(example_of, kept.outputs))
    inputs = map(example_of, kept.module.graph.find_nodes(op="placeholder"))
    owners = Counter(storage for value in (*inputs, *outputs) for storage in _storages(value))
    differentiable = [index for index, value in enumerate(outputs) if _is_differentiable(value)]
    return frozenset(
        index
        for index in differentiable
        if len(differentiable) > 1
        and outputs[index].dim()
        and {owners[storage] for storage in _storages(outputs[index])} == {1}
    )


def has_random_ops(joint: fx.Graph) -> bool:
    return any(map(is_random, joint.nodes))


def can_run_twice(joint: fx.Graph) -> bool:
    """Whether a second run, from the same generator state, does nothing but give the same values."""
    effects = (ops.name_of(node.target) for node in joint.nodes if nature_of(node) > Nature.DRAW)
    harmless = all(name.startswith(("inductor_", "sym_constrain")) or "assert" in name for name in effects)
    return harmless and not aot.inputs_written_after_forward(joint)


def reads_outputs(frontiers: Frontiers) -> bool:
    """Whether anything but the caller uses what the forward returns, so that the backward may hold it."""
    joint = frontiers.joint.graph
    returned = {
        base_of(node) for node in aot.outputs_of(joint)[: frontiers.num_fwd_outputs] if node is not None
    }
    readers = (node for node in joint.nodes if node.op == "call_function" and not ops.is_view(node))
    return any(base_of(source) in returned for node in readers for source in node.all_input_nodes)


def remakes_choices(frontiers: Frontiers) -> bool:
    """Whether a second run, rounded in another way, might send an output through other experts or indices."""
    joint = frontiers.joint.graph
    facts = Facts(joint, frontiers.num_fwd_outputs, Tags.IGNORED, replays=True, is_exact=False)
    steered = descendants(facts.nodes, facts.choices) & facts.returned
    values = (tensor for node in steered for tensor in ops.tensors_of(node))
    return any(value.dim() and (value.is_floating_point() or value.is_complex()) for value in values)


def traced_bytes(value: Tensor) -> int:
    known = (part for part in parts_of(value) if not symbols.is_data_dependent(part.numel()))
    return sum(symbols.traced_value(part.numel()) * part.element_size() for part in known)


def returned_notes(pick: Pick) -> list[str]:
    """For a graph that returns the loss: names a large tensor that it returns too."""
    buffers = pick.lifted.problem.buffers
    returned = tensor_infos(pick.lifted, (i for i, b in enumerate(buffers) if b.kind is Kind.OUTPUT))
    return [
        f"the returned {info.label()} holds {format_bytes(info.nbytes)} throughout. If these are logits that "
        "training does not read, compile(..., loss_only=True) drops them, and lets the loss be tiled"
        for info in returned[:1]
        if info.nbytes >= NOTABLE_SHARE * pick.schedule.peak
    ]


def only_loss(result: Any) -> Any:
    """The same type, with nothing in it but the loss. A result with no loss is left as it is."""
    if isinstance(result, Mapping):
        return type(result)(loss=result["loss"]) if _is_loss(result.get("loss")) else result  # type: ignore[call-arg]
    if not isinstance(result, (tuple, list)) or not result or not _is_loss(result[0]):
        return result
    emptied = [result[0]] + [None] * (len(result) - 1)
    return type(result)(*emptied) if hasattr(result, "_fields") else type(result)(emptied)


def _is_loss(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _storages(value: Any) -> list[object]:
    parts = parts_of(value) if isinstance(value, Tensor) else []
    return [part.untyped_storage() for part in parts if part.layout == torch.strided]
