"""What is recomputed, when, and when it is freed."""

from contextlib import nullcontext

import pytest
import torch
from eager_checks import TOOLS, Watch, assert_nothing_installed, leaves, no_cycle_collector, watch_backward
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor

import ac_compile
from ac_compile import recompute

pytestmark = pytest.mark.assumption


def chain(x, length, op=torch.sin):
    for _ in range(length):
        x = op(x)
    return x


@pytest.mark.parametrize("tool", TOOLS)
def test_saved_tensors_are_dropped_and_each_op_repeats_once(tool, device):
    with Watch() as forward:
        y = tool(chain)(leaves(device)[0], 10)
    assert forward.alive("sin") == 1
    assert watch_backward(y).counts["sin"] == 9  # The last sine saves its input, not its result.


def test_backward_of_one_chain_runs_nothing_of_the_other():
    a, b = leaves()
    with recompute():
        for _ in range(4):
            a, b = a.sin(), b.tanh()
    first, second = watch_backward(a).counts, watch_backward(b).counts
    assert (first["sin"], first["tanh"]) == (3, 0)
    assert (second["sin"], second["tanh"]) == (0, 4)


def test_a_mask_does_not_need_the_values_that_it_is_shaped_like():
    x, w = leaves()
    with recompute():
        y = F.dropout(x @ w, 0.5)
    counts = watch_backward(y, inputs=[x]).counts
    assert (counts["bernoulli_"], counts["mm"]) == (1, 1)  # The one matmul is the gradient's.


@pytest.mark.parametrize("retain_graph", [False, True])
def test_kept_ops_split_a_chain_into_segments(retain_graph):
    y = leaves()[0]
    with recompute(["exp"]):
        for _ in range(5):
            y = chain(y, 4).exp()
    watch = watch_backward(y, retain_graph=retain_graph)
    assert (watch.counts["sin"], watch.counts["exp"]) == (15, 0)
    assert watch.most_alive["sin"] == 3
    assert watch.alive("sin") == 0


def test_results_that_autograd_did_not_save_are_freed_during_the_replay():
    with recompute():
        y = chain(leaves()[0], 10, lambda h: h + 1).sin()
    assert watch_backward(y).most_alive["add"] == 2


def test_in_place_ops_replay_without_a_copy():
    with recompute():
        y = chain(leaves()[0].clone(), 10, lambda h: h.add_(1)).sin()
    with Watch() as watch:
        saved = y.grad_fn._saved_self
        assert watch.counts["add_"] == 10
        assert watch.alive("add_") == watch.alive("clone") == 1
    assert torch.equal(saved.sin(), y)


def test_nested_regions_hold_one_inner_region_at_a_time():
    y = leaves()[0]
    with recompute():
        for _ in range(5):
            with recompute():
                y = chain(y, 6)
    assert watch_backward(y).most_alive["sin"] == 4 + 5  # The boundaries, and one region's inside.


def test_the_innermost_policy_wins():
    with recompute(["tanh"]):
        y = leaves()[0].tanh()
        with recompute(["exp"]):
            y = y.exp().tanh()
    counts = watch_backward(y).counts
    assert (counts["tanh"], counts["exp"]) == (1, 0)


def test_what_a_custom_function_computes_is_recomputed():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(result := x.exp())
            return result

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] + 0 * ctx.saved_tensors[0]

    with Watch() as forward, recompute():
        y = chain(leaves()[0], 3, Exp.apply) + 1
    assert forward.alive("exp") == 0
    assert watch_backward(y, retain_graph=True).counts["exp"] == 3
    assert watch_backward(y).counts["exp"] == 3


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("run_backward", [False, True])
def test_everything_is_freed_without_the_cycle_collector(tool, run_backward):
    def function(h):
        return F.dropout((h @ h).sin().exp(), 0.5).relu_().tanh() + 1

    with no_cycle_collector(), Watch() as watch:
        y = tool(function, ["mm"])(leaves()[0].abs())
        assert (watch.alive("abs"), watch.alive("mm")) == (1, 1)
        if run_backward:
            y.backward(y.detach(), inputs=None)
        else:
            del y
        assert [watch.alive(name) for name in ("abs", "mm", "sin", "exp", "bernoulli_", "tanh")] == [0] * 6


def test_a_kept_result_that_nothing_needs_is_freed():
    x, w = leaves()
    with Watch() as watch, recompute(["mm"]):
        y = x @ w + 1
        del y
        assert watch.alive("mm") == 0


def test_a_training_loop_inside_the_block_does_not_accumulate():
    w = leaves()[0]
    optimizer = torch.optim.Adam([w])
    with no_cycle_collector(), Watch() as watch, recompute():
        for _ in range(5):
            chain(w, 3).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert watch.alive("mul") <= 1


@pytest.mark.parametrize("run_backward", [False, True])
def test_a_long_chain_meets_no_recursion_limit(run_backward):
    x = torch.zeros(1, requires_grad=True)
    with Watch() as watch:
        start = x.clone()
    with recompute():
        y = chain(start, 20_000, torch.neg).exp()
    if run_backward:
        y.backward()
        assert x.grad == 1
    del y, start
    assert watch.alive("clone") == 0


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_stays_installed_after_an_exception(tool, error):
    def fail(*args, **kwargs):
        raise error

    for checkpointed in (tool(tool(fail)), tool(torch.sin, policy=fail)):
        with pytest.raises(error):
            checkpointed(leaves()[0])
        assert_nothing_installed()


def mutate_plainly(tensor):
    tensor[1:].add_(1)


def mutate_then_again_in_a_region(tensor):
    tensor.add_(1)
    with recompute():
        tensor.add_(1)


def mutate_through_data(tensor):
    tensor.data.add_(1)


def free_the_storage(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.assumption
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    "mutate", [mutate_plainly, mutate_then_again_in_a_region, mutate_through_data, free_the_storage]
)
def test_an_input_that_eager_does_not_save_may_change_before_the_backward(tool, mutate, device):
    bias, x = torch.zeros(4, device=device), leaves(device)[0]
    y = tool(lambda x: (x + bias).sin())(x)
    mutate(bias)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], x.cos())


def test_an_input_that_eager_saves_fares_as_in_eager():
    def gradient(region, change):
        scale = torch.full((4,), 2.0)
        with region():
            y = (x * scale).sin()
        change(scale)
        return torch.autograd.grad(y.sum(), x)[0]

    x = leaves()[0]
    assert torch.equal(gradient(recompute, mutate_through_data), gradient(nullcontext, mutate_through_data))
    with pytest.raises(RuntimeError, match=r"shape \[4\], but it was modified by an in-place"):
        gradient(recompute, mutate_plainly)


def test_a_wrapper_subclass_may_change_before_the_backward():
    x, bias = (TwoTensor(torch.ones(3), torch.ones(3)) for _ in range(2))
    with recompute():
        y = (x.requires_grad_() + bias).sin()
    bias.add_(1)
    y.sum().backward()
    assert torch.equal(x.grad.a, torch.full((3,), 2.0).cos())


def test_a_weight_in_numpys_memory_that_changes_is_an_error():
    array = torch.zeros(4).numpy()
    bias = torch.nn.Parameter(torch.from_numpy(array))
    y = ac_compile.checkpoint(lambda x: (x + bias).sin(), leaves()[0])
    y.sum().backward(retain_graph=True)
    array += 1
    with pytest.raises(RuntimeError, match="shared with NumPy"):
        y.sum().backward()


def test_an_op_that_changes_its_size_is_an_error():
    sizes = [3, 2]

    @torch.library.custom_op("eager_test::fickle", mutates_args=())
    def fickle(x: torch.Tensor) -> torch.Tensor:
        return x.new_ones(sizes.pop())

    x = torch.ones(1, requires_grad=True)
    with recompute():
        y = x * fickle(x.detach())
    with pytest.raises(RuntimeError, match=r"fickle\.default gave 8 bytes in the forward and 12"):
        y.sum().backward()


def test_nothing_is_installed_when_gradients_are_off():
    with torch.no_grad(), recompute():
        assert_nothing_installed()


def test_deep_nesting_is_right_and_its_work_is_linear():
    def nested(x, depth, region):
        with region():
            return nested(x.sin(), depth - 1, region).tanh() if depth else x

    def operators_run(depth):
        result = nested(x, depth, ac_compile.recompute).sum()
        ran = ac_compile.list_operators(lambda: found.append(torch.autograd.grad(result, x)))
        torch.testing.assert_close(found[-1], torch.autograd.grad(nested(x, depth, nullcontext).sum(), x))
        return len(ran)

    x, found = torch.randn(8, requires_grad=True), []
    assert operators_run(200) <= 6 * operators_run(40)
