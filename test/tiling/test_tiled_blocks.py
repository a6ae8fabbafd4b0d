"""MLPs, attention, convolutions and whole steps in tiles, and masks at one bit an element."""

import functools

import pytest
import torch
from helpers import Rescale
from joints import KINDS, capture, check_candidates, run
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ac_compile.tiling import offers

pytestmark = pytest.mark.usefixtures("small_tiles")
aten = torch.ops.aten


def leaves(*shapes, device="cpu"):
    return [torch.randn(shape, device=device).mul(0.5).requires_grad_() for shape in shapes]


def gated(x, gate, up, down):
    x = F.layer_norm(x, x.shape[-1:])
    return x + (F.silu(x @ gate) * (x @ up)) @ down


def gated_inputs(device="cpu"):
    return leaves((3, 37, 8), (8, 96), (8, 96), (96, 8), device=device)


def written_out(q, k, v, chance=0.0):
    scores = (q @ k.mT).masked_fill(torch.ones(45, 45, device=q.device).triu(1).bool(), -torch.inf)
    return F.dropout(scores.softmax(-1), chance) @ v


def all_regions(runs):
    return " | ".join(region for candidate, _ in runs for region in candidate.regions)


def nodes_of(candidate, target):
    return [node for node in candidate.build().graph.nodes if node.target is target]


@pytest.mark.parametrize("kind", KINDS)
def test_a_gated_mlp_never_holds_its_hidden_layer_whole(kind, device):
    expected, runs = check_candidates(capture(gated, *gated_inputs(device), kind=kind))
    assert runs[0][1].largest <= expected.largest / 4
    assert runs[0][1].flops == expected.flops


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [1, 5])
def test_written_out_attention_never_holds_its_scores_whole(batch, kind, device):
    expected, runs = check_candidates(
        capture(written_out, *leaves(*[(batch, 3, 45, 4)] * 3, device=device), kind=kind)
    )
    assert runs[0][1].largest <= expected.largest / 2


@pytest.mark.assumption
@pytest.mark.parametrize("kind", KINDS)
def test_fused_attention_runs_a_part_of_the_batch_or_heads_at_a_time(kind, device):
    def attend(x, w, bias):
        q, k, v = ((x @ part).unflatten(-1, (2, 16)).transpose(1, 2) for part in w)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias.detach()).square().mean()

    _, runs = check_candidates(
        capture(attend, *leaves((5, 32, 4), (3, 4, 32), (5, 1, 32, 32), device=device), kind=kind)
    )
    candidate = next(candidate for candidate, _ in runs if candidate.step_tiles == 2)
    kernels = [node for node in candidate.build().graph.nodes if "scaled_dot_product" in node.name]
    assert len(kernels) >= 4
    assert all(node.args[0].meta["val"].shape[:2].numel() <= 6 for node in kernels)


@pytest.mark.parametrize("keys", [4, 8])
def test_fused_attention_over_one_sample_runs_a_few_heads_at_a_time(keys, device):
    def attend(x, to_queries, to_keys):
        q, k, v = ((x @ w).unflatten(-1, (-1, 16)).transpose(1, 2) for w in (to_queries, *to_keys))
        k, v = (each[:, :, None].expand(-1, -1, 8 // keys, -1, -1).flatten(1, 2) for each in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + mixed.transpose(1, 2).flatten(2) @ to_queries.T

    _, runs = check_candidates(
        capture(attend, *leaves((1, 72, 4), (4, 128), (2, 4, 16 * keys), device=device))
    )
    nodes = (node for candidate, _ in runs for node in candidate.build().graph.nodes)
    heads = [node.args[0].meta["val"].shape[1] for node in nodes if "scaled_dot_product" in node.name]
    assert min(heads) < 8


def convolutions(norm):
    layers = [
        nn.Conv2d(2, 16, 3, padding=1, bias=False),
        norm,
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
    ]
    return nn.Sequential(*layers, nn.Conv2d(16, 2, 1, bias=False))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(4, 16), lambda: nn.BatchNorm2d(16).eval()])
def test_convolutions_are_tiled_over_the_batch(norm, kind, device):
    model = convolutions(norm()).to(device, memory_format=torch.channels_last)
    expected, runs = check_candidates(capture(model, torch.randn(7, 2, 8, 8, device=device), kind=kind))
    assert min(found.largest for _, found in runs) <= expected.largest / 2


@pytest.mark.parametrize("kind", KINDS)
def test_batch_norm_in_training_sees_the_whole_batch_and_updates_its_buffers_once(kind):
    model = nn.Sequential(convolutions(nn.Identity()), convolutions(nn.BatchNorm2d(16)))
    _, runs = check_candidates(capture(model, torch.randn(7, 2, 8, 8), kind=kind))
    assert runs
    for candidate, _ in runs:
        (statistics,) = (
            n for n in candidate.build().graph.nodes if "var_mean" in n.name or "norm_legit" in n.name
        )
        assert statistics.args[0].meta["val"].shape == (7, 16, 8, 8)
        assert statistics.args[0].target is aten.convolution.default


@pytest.mark.assumption
@pytest.mark.parametrize("kind", KINDS)
def test_dropout_keeps_its_draws_and_saves_them_as_bits(kind, device):
    def attend(q, k, v):
        return F.dropout(written_out(q, k, v, 0.3), 0.2).square().sum()

    _, runs = check_candidates(capture(attend, *leaves(*[(4, 3, 45, 4)] * 3, device=device), kind=kind))
    assert "mask [4, 3, 45, 45] at one bit an element" in all_regions(runs)
    assert "the step around [4, 3, 45, 45] in 4 turns of a loop along dim 0, with its" in all_regions(runs)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_that_are_packed_a_word_at_a_time_are_unpacked_in_each_turn(kind, device):
    def step(x, weight):
        return F.dropout(F.dropout(x @ weight, 0.3).tanh(), 0.5).square().sum()

    _, runs = check_candidates(capture(step, *leaves((4, 6, 8), (8, 256), device=device), kind=kind))
    regions = runs[-1][0].regions
    assert any("at one bit" in text for text in regions) and any(
        "turns of a loop" in text for text in regions
    )


@pytest.mark.parametrize("length", [64, 61, 128])
def test_only_the_bits_of_a_mask_cross_to_the_backward(length):
    _, runs = check_candidates(capture(lambda x: F.dropout(x, 0.5), *leaves((128, length))))
    graph = runs[0][0].build().graph
    crossing = [
        node.meta["val"]
        for node in graph.nodes
        if node.op == "call_function" and node.meta["partitioner_tag"] == "is_forward"
        if any(
            user.meta.get("partitioner_tag") == "is_backward" and user.op != "output" for user in node.users
        )
    ]
    assert [value.numel() * value.element_size() for value in crossing] == [128 * -(-length // 8)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("block", "shapes"),
    [
        (gated, [(4, 64, 8), (8, 96), (8, 96), (96, 8)]),
        (written_out, [(4, 3, 45, 4)] * 3),
        (lambda x, a, b: F.conv2d(F.conv2d(x, a).tanh(), b), [(8, 2, 12, 12), (32, 2, 3, 3), (2, 32, 1, 1)]),
    ],
)
def test_the_error_against_float64_is_at_most_doubled(block, shapes, dtype):
    args = [leaf.detach().to(dtype).requires_grad_() for leaf in leaves(*shapes)]
    joint = capture(block, *args)
    inputs = joint.inputs()
    exact = {arg.data_ptr(): arg.detach().double().requires_grad_() for arg in args}
    block(*exact.values()).backward(inputs[-1].double())
    expected = [exact[primal.data_ptr()].grad for primal in joint.primals]

    def errors(module):
        found = run(module, inputs).outputs[1:]
        return torch.stack([(ours - true).norm() for ours, true in zip(found, expected, strict=True)])

    worst = torch.stack([errors(candidate.build()) for candidate in joint.candidates()]).amax(0)
    assert (worst <= 2 * errors(joint.module)).all(), (worst, errors(joint.module))


def test_an_op_that_mixes_rows_gets_its_whole_input():
    def mixing(x, gate, up, down):
        hidden = (x @ gate).tanh()
        return ((hidden - hidden.mean((0, 1))).cumsum(1).roll(1, 0) * (x @ up).softmax(1)) @ down

    _, runs = check_candidates(capture(mixing, *gated_inputs()))
    assert runs


def test_a_custom_op_is_called_once_on_whole_tensors():
    with torch.library._scoped_library("tiling_test", "FRAGMENT") as library:
        library.define("flip(Tensor x) -> Tensor")
        library.impl("flip", lambda x: x.flip(0), "CompositeExplicitAutograd")

        def flipped(x, *weights):
            return gated(x + torch.ops.tiling_test.flip(x.detach().sin()), *weights).sum()

        _, runs = check_candidates(capture(flipped, *gated_inputs()))
        assert runs
        assert all(len(nodes_of(c, torch.ops.tiling_test.flip.default)) == 1 for c, _ in runs)


def test_a_mutated_input_is_read_before_it_is_written():
    def step(x, gate, up, down, state):
        loss = gated(x + state, gate, up, down).sum()
        state.mul_(2)
        return loss

    _, runs = check_candidates(capture(step, *gated_inputs(), torch.randn(3, 37, 8)))
    assert runs


def test_an_input_that_only_the_backward_reads_is_not_read_early():
    def step(x, w, factor):
        return Rescale.apply(x @ w, factor).logsumexp(-1).sum()

    _, runs = check_candidates(capture(step, *leaves((100, 8), (8, 96)), torch.randn(96)))
    assert "tiles" in all_regions(runs)
    assert "in the forward" not in all_regions(runs)


def test_tiles_keep_their_checkpoint_tags_and_a_binding_recompute_stays_in_the_backward():
    def policy(_, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is aten.mm.default else CheckpointPolicy.MUST_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def step(*args):
        return checkpoint(gated, *args, use_reentrant=False, context_fn=contexts).sum()

    _, runs = check_candidates(capture(step, *gated_inputs()))
    mildest = runs[0][0]
    assert "in the forward" not in all_regions(runs)
    assert len(nodes_of(mildest, aten.silu.default)) > 1
    assert {node.meta["recompute"] for node in nodes_of(mildest, aten.silu.default)} == {
        CheckpointPolicy.MUST_RECOMPUTE
    }
    forward = [n for n in nodes_of(mildest, aten.mm.default) if n.meta["partitioner_tag"] == "is_forward"]
    assert {node.meta["recompute"] for node in forward} == {CheckpointPolicy.MUST_SAVE}


def test_building_leaves_the_original_alone_and_gives_the_same_graph_again():
    joint = capture(gated, *gated_inputs())
    before = str(joint.module.graph), [dict(node.meta) for node in joint.module.graph.nodes]
    first, second = ([str(candidate.build().graph) for candidate in joint.candidates()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first) > 1
    assert str(joint.module.graph) == before[0]
    for node, meta in zip(joint.module.graph.nodes, before[1], strict=True):
        assert node.meta.keys() == meta.keys()
        assert all(node.meta[key] is meta[key] for key in meta)


def test_small_graphs_have_no_candidates(monkeypatch):
    monkeypatch.setattr(offers, "LEAST_BYTES", 2**20)
    assert capture(gated, *gated_inputs()).candidates() == []
