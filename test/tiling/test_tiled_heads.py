"""The loss head: its logits never exist whole, no matmul is repeated, and the gradients are the same."""

import functools

import pytest
import torch
from joints import KINDS, assert_same_step, capture, check_candidates, run, size_of
from torch.nn import functional as F

from ac_compile import tiling
from ac_compile.tiling.sizes import Scale

pytestmark = pytest.mark.usefixtures("small_tiles")
BATCH, LENGTH, WIDTH, CLASSES = 2, 53, 8, 97
LOGITS = BATCH * LENGTH * CLASSES
EARLY = "with its gradients in the forward"
check_mildest = functools.partial(check_candidates, most=1)


def batch(device="cpu", length=LENGTH, batch=BATCH, dtype=torch.float32):
    x = torch.randn(batch, length, WIDTH).to(device, dtype).requires_grad_()
    w = torch.randn(CLASSES, WIDTH).mul(0.3).to(device, dtype).requires_grad_()
    b = torch.randn(CLASSES).to(device, dtype).requires_grad_()
    y = torch.randint(CLASSES, (batch, length), device=device)
    return x, w, b, y


def entropy(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def plain(x, w, b, y):
    return entropy(F.linear(x, w, b), y)


def ignoring(x, w, b, y):
    return entropy(F.linear(x, w), y.masked_fill(y % 3 == 0, -100))


def smoothed_and_weighted(x, w, b, y):
    return entropy(F.linear(x, w), y, weight=b.detach().abs(), label_smoothing=0.1, ignore_index=5)


def summed_and_capped(x, w, b, y):
    return entropy(3 * torch.tanh(F.linear(x, w, b) / 3), y, reduction="sum")


def masked_rows(x, w, b, y):
    kept = (y.flatten() % 2).float()
    return (entropy(F.linear(x, w), y, reduction="none") * kept).sum() / kept.sum()


def shifted(x, w, b, y):
    return entropy(F.linear(x, w)[:, :-1].contiguous(), y[:, 1:])


def padded(x, w, b, y):
    """As Inductor aligns a matmul on a GPU."""
    logits = F.linear(F.pad(x.flatten(0, 1), (0, 0, 0, 6)), w)
    logits = F.pad(logits, (0, 0, 0, 1))[:-1]
    return F.cross_entropy(
        torch.cat([logits[:-6], logits.new_zeros(2, CLASSES)]), F.pad(y.flatten(), (0, 2), value=-100)
    )


def tied(x, w, b, y):
    return entropy(F.linear(F.embedding(y, w) + x, w), y.flip(1))


def classes_second(x, w, b, y):
    return F.cross_entropy(F.linear(x, w).transpose(1, 2), y)


def gathered(x, w, b, y):
    return -F.linear(x, w).log_softmax(-1).gather(-1, y[..., None]).mean()


def indexed(x, w, b, y):
    scores = F.linear(x, w).flatten(0, 1).log_softmax(-1)
    return -scores[torch.arange(len(scores), device=x.device), y.flatten() - 4].mean()


def with_z_loss(x, w, b, y):
    logits = F.linear(x, w)
    return entropy(logits, y) + 0.1 * logits.logsumexp(-1).square().mean()


def distilled(x, w, b, y):
    teacher = F.linear(x.detach().sin(), w.detach().cos()).softmax(-1)
    return F.kl_div(F.linear(x, w).log_softmax(-1), teacher, reduction="batchmean")


def squared_error(x, w, b, y):
    return F.mse_loss(F.linear(x, w), b.detach().expand(*y.shape, -1))


HEADS = [plain, ignoring, smoothed_and_weighted, summed_and_capped, masked_rows, shifted, padded, tied]
HEADS += [classes_second, gathered, indexed, with_z_loss, distilled, squared_error]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("head", HEADS)
def test_a_scalar_loss_is_finished_tile_by_tile(head, kind, device):
    expected, runs = check_mildest(capture(head, *batch(device), kind=kind))
    mildest, found = runs[0]
    assert EARLY in mildest.regions[0]
    assert found.largest <= LOGITS / 3
    assert found.flops == expected.flops


@pytest.mark.parametrize("kind", KINDS)
def test_one_sequence_with_shifted_logits_is_tiled_along_its_tokens(kind):
    _, runs = check_mildest(capture(shifted, *batch(batch=1), kind=kind))
    assert runs[0][1].largest <= LENGTH * CLASSES / 3


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_zero_when_every_label_is_ignored(kind):
    x, w, b, y = batch()
    _, runs = check_mildest(capture(plain, x, w, b, torch.full_like(y, -100), kind=kind))
    assert not any(grad.any() for grad in runs[0][1].outputs[1:] if grad is not None)


def sums_of_logits(module):
    """How many sums run along the classes."""
    sums = module.graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList)
    return sum(node.args[0].meta["val"].shape[-1] == CLASSES and node.args[1] == [1] for node in sums)


@pytest.mark.assumption
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tile_sums_its_exponentials_and_not_its_one_hot_rows(dtype):
    joint = capture(ignoring, *batch(dtype=dtype), kind="decomposed")
    tiled = joint.candidates()[0]
    assert sums_of_logits(joint.module) == 2
    assert sums_of_logits(tiled.build()) == tiled.block_tiles


def test_one_hot_rows_sum_to_nothing_for_a_label_that_is_no_class():
    def head(x, w, b, y):
        logits = F.linear(x, w).flatten(0, 1)
        matches = (2 * y.view(-1, 1) - 50).expand_as(logits) == torch.arange(CLASSES).view(1, -1)
        rows = torch.where(matches, 3.0, 0.0) * x.detach().flatten(0, 1)[:, :1]
        return (logits.sin() * rows.sum(1, keepdim=True)).mean()

    joint = capture(head, *batch(), kind="aot_eager")
    _, runs = check_mildest(joint)
    assert (sums_of_logits(joint.module), sums_of_logits(runs[0][0].build())) == (1, 0)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.002, 0.002)


class Nudge(Clip):
    @staticmethod
    def backward(ctx, grad):
        return grad + 0.01


def clipped(x, w, b, y):
    return entropy(Clip.apply(F.linear(x, w)), y)


def nudged(x, w, b, y):
    return entropy(Nudge.apply(F.linear(x, w)), y)


def per_token(x, w, b, y):
    return entropy(F.linear(x, w), y, reduction="none")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("head", [clipped, nudged, per_token])
def test_gradients_that_are_no_multiple_of_one_number_wait_for_the_backward(head, kind):
    _, runs = check_mildest(capture(head, *batch(), kind=kind), scale=3.0)
    assert runs[0][1].largest <= LOGITS / 3
    assert not any(EARLY in region for candidate, _ in runs for region in candidate.regions)


def test_a_loss_that_is_returned_twice_or_transformed_keeps_its_gradients():
    def losses(*args):
        loss = plain(*args)
        return loss.sqrt(), loss * 2

    _, runs = check_mildest(capture(losses, *batch()))
    assert EARLY in runs[0][0].regions[0]


def test_float16_gradients_wait_for_the_loss_scale():
    candidates = capture(plain, *batch(dtype=torch.float16)).candidates()[:1]
    assert candidates
    assert not any(EARLY in region for candidate in candidates for region in candidate.regions)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_error_against_float64_is_at_most_doubled(dtype, kind):
    def upcast(x, w, b, y):
        logits = F.linear(x, w, b)
        return entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), y)

    args = batch(length=256, dtype=dtype)
    joint = capture(upcast, *args, kind=kind)
    exact = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in joint.primals]
    by_rank = {x.dim() if x.is_floating_point() else 0: x for x in exact}
    upcast(*(by_rank[rank] for rank in (3, 2, 1, 0))).backward(torch.tensor(0.7).double())

    def errors(module):
        grads = run(module, joint.inputs()).outputs[1:]
        return torch.stack([(g - x.grad).norm() for g, x in zip(grads, exact, strict=True) if g is not None])

    allowed = 2 * errors(joint.module)
    worst = torch.stack([errors(candidate.build()) for candidate in joint.candidates()[:3]]).amax(0)
    assert (worst <= allowed).all(), (worst, allowed)


@pytest.mark.parametrize("kind", KINDS)
def test_returned_logits_stay_whole_and_a_note_says_so(kind):
    def both(x, w, b, y):
        logits = F.linear(x, w)
        return entropy(logits, y), logits

    joint = capture(both, *batch(), kind=kind)
    _, runs = check_mildest(joint)
    scale = Scale(size_of)
    whole = [
        node.target for node in runs[0][0].build().graph.nodes if scale.computed_bytes(node) >= 4 * LOGITS
    ]
    assert whole == [torch.ops.aten.mm.default]
    (note,) = tiling.notes(joint.module, joint.num_fwd_outputs, size_of)
    assert "output 1, [2, 53, 97], is returned" in note


@pytest.mark.assumption
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("head", [plain, shifted, squared_error])
def test_dynamic_lengths_add_no_guard_and_serve_other_lengths(head, kind):
    x, w, b, y = batch()
    torch._dynamo.mark_dynamic(x, 1)
    torch._dynamo.mark_dynamic(y, 1)
    joint = capture(head, x, w, b, y, kind=kind, dynamic=None)
    values = [node.meta["val"] for node in joint.module.graph.find_nodes(op="placeholder")]
    shapes = next(value for value in values if isinstance(value, torch.SymInt)).node.shape_env
    guards = len(shapes.guards)
    _, runs = check_mildest(joint)
    assert len(shapes.guards) == guards
    mildest, found = runs[0]
    assert found.largest <= LOGITS / 3
    assert len(mildest.conditions) == (head is not squared_error)  # That one is tiled along its classes.

    longer = dict(zip((x.shape, w.shape, b.shape, y.shape), batch(length=131), strict=True))
    inputs = [131 if isinstance(v, int) else longer.get(v.shape, v) for v in joint.inputs()]
    expected = run(joint.module, inputs, traced_shape=False)
    for candidate, _ in runs:
        assert_same_step(run(candidate.build(), inputs, traced_shape=False), expected)
