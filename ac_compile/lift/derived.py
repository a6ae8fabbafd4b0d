"""Nodes that have no memory of their own, and are made again wherever they are read."""

from __future__ import annotations

import operator

from torch import fx

from ..cost.calls import Call
from ..cost.times import loop_length, weight_of
from ..inductor.fusion import is_elementwise, is_fusible
from ..joint import base_of, ops, symbols
from ..joint.kinds import Nature
from ..joint.tags import Wish
from .facts import Facts

# A value that several kernels read is folded into each only if it is this little work (see
# cost/times.py), and if what it reads is hardly larger than itself.
LIGHT = 6
SLACK = 1.1
BROADCAST = 64
"""A reader whose loop is this many times longer would repeat a folded op as often."""


def free_nodes(facts: Facts) -> set[fx.Node]:
    """Views, constants and arithmetic on sizes."""
    return {node for node in facts.nodes if node.op == "get_attr" or _is_free(node, facts)}


def _is_free(node: fx.Node, facts: Facts) -> bool:
    if node.op != "call_function" or facts.nature[node] is not Nature.PURE or symbols.binds_unbacked(node):
        return False
    if node.target is operator.getitem:
        return ops.is_view(node) and not symbols.binds_unbacked(node.args[0])
    return ops.is_view(node) or (
        not ops.tensors_of(node) and not any(map(ops.tensors_of, node.all_input_nodes))
    )


def broadcast_nodes(calls: dict[fx.Node, Call]) -> set[fx.Node]:
    """Small elementwise results that a far longer loop reads, such as a norm's scale for each channel."""
    return {
        base
        for reader, call in calls.items()
        if is_fusible(reader.target)
        for base in map(base_of, reader.all_input_nodes)
        if base in calls
        and is_elementwise(base.target)
        and calls[base].inputs
        and 1 < loop_length(calls[base]) <= loop_length(call) // BROADCAST
    }


def drawn_masks(calls: dict[fx.Node, Call]) -> set[fx.Node]:
    """Inductor never folds random numbers. If it folded their mask away, they would be stored for it."""
    return {
        reader
        for node, call in calls.items()
        if ops.is_inductor_draw(call.target)
        for reader in node.users
        if reader in calls and is_elementwise(reader.target)
    }


def folded_nodes(facts: Facts, calls: dict[fx.Node, Call], stored: set[fx.Node]) -> set[fx.Node]:
    """Elementwise ops that Inductor computes inside their readers, and that are never worth saving."""
    readers: dict[fx.Node, set[fx.Node]] = {}
    stage, library_calls = {}, 0
    for node in calls:
        library_calls += not is_fusible(node.target)
        stage[node] = library_calls, node in facts.backward, node in facts.needs_tangent
        for source in node.all_input_nodes:
            readers.setdefault(base_of(source), set()).add(node)

    held: dict[fx.Node, dict[fx.Node, int]] = {}
    """For each folded node, the bytes of each tensor that has to exist for it."""
    work: dict[fx.Node, float] = {}
    for node, call in calls.items():
        users = readers.get(node, ())
        if (
            node in stored
            or node in facts.returned
            or node in facts.gradient_bases
            or not _can_fold(node, facts)
            or not all(_can_absorb(u, facts) for u in users)
        ):
            continue
        sources = [base_of(source) for source in node.all_input_nodes]
        needs: dict[fx.Node, int] = {}
        for source in sources:
            needs |= held.get(source, {source: _bytes(source, calls)})
        weight = weight_of(call.name) + sum(work.get(source, 0) for source in sources)
        is_local = (
            len(users) == 1 and all(stage[user] == stage[node] for user in users) and weight < 100 * LIGHT
        )
        if is_local or (weight <= LIGHT and sum(needs.values()) <= SLACK * call.results[0].nbytes):
            held[node], work[node] = needs, weight
    return set(held)


def _bytes(node: fx.Node, calls: dict[fx.Node, Call]) -> int:
    if node.target is operator.getitem and node.args[0] in calls:
        return max((result.nbytes for result in calls[node.args[0]].results), default=0)
    return sum(result.nbytes for result in calls[node].results) if node in calls else 0


def _can_fold(node: fx.Node, facts: Facts) -> bool:
    if not is_elementwise(node.target) or not is_fusible(node.target) or len(ops.tensors_of(node)) != 1:
        return False
    is_kept = facts.wish(node) is Wish.MUST_SAVE or node in facts.region_edges
    return facts.nature[node] is Nature.PURE and facts.can_repeat(node) and not is_kept


def _can_absorb(node: fx.Node, facts: Facts) -> bool:
    return is_fusible(node.target) and node not in facts.writes
