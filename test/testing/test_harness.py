import pytest
import torch
from helpers import aten, leaf
from torch import nn
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.proxy_tensor import make_fx

from ac_compile.testing import assert_matches_eager, assert_op_counts, count_ops, measure_peak

mm, sin = aten.mm.default, aten.sin.default


@pytest.fixture
def graph():
    return make_fx(lambda x: (x @ x @ x).sin())(torch.eye(2))


def test_count_ops_runs_the_graph_when_the_counts_hold(graph):
    run = count_ops(graph, [], op=[mm, aten.sin], freq=[2, 1])
    assert torch.equal(run([torch.eye(2)]), torch.eye(2).sin())


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"freq": 1}, "expected 1, found 2"),
        ({"freq": 3}, "expected 3, found 2"),
        ({"freq_ge": 3}, "at least 3, found 2"),
    ],
)
def test_a_failed_count_shows_both_counts(graph, counts, message):
    count_ops(graph, [], op=mm, freq_ge=1)
    with pytest.raises(AssertionError, match=message):
        count_ops(graph, [], op=mm, **counts)


@pytest.mark.parametrize(
    "arguments", [{"op": mm}, {"op": [mm, sin], "freq": 1}, {"op": "mm", "freq": 0}, {"freq": 0}]
)
def test_a_count_that_could_not_fail_is_refused(graph, arguments):
    with pytest.raises((TypeError, ValueError), match="Give"):
        count_ops(graph, [], **arguments)


def test_assert_op_counts_works_with_any_partitioner():
    assert_op_counts(
        torch.sin, leaf(2), forward={sin: 1}, backward={aten.cos: 1}, partition_fn=default_partition
    )
    with pytest.raises(AssertionError, match=r"backward graph.*expected 2, found 1"):
        assert_op_counts(torch.sin, leaf(2), backward={aten.cos: 2}, partition_fn=default_partition)


def test_a_compiler_that_was_never_called_is_a_failure():
    with pytest.raises(AssertionError, match="backward compiler was never called"):
        assert_op_counts(torch.sin, torch.ones(2), backward={mm: 0})


@pytest.mark.parametrize(
    ("spoil", "label"),
    [
        (lambda model, out: out + 1, "output 0"),
        (lambda model, out: out.detach() + 2 * (out - out.detach()), "gradient of input 0"),
        (lambda model, out: out + (model[0].bias - model[0].bias.detach()), "gradient of 0.bias"),
        (lambda model, out: (model[1].running_mean.data.add_(1), out)[1], "buffer 1.running_mean"),
    ],
)
def test_assert_matches_eager_names_what_differs_and_leaves_no_trace(spoil, label):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.2))
    x = leaf(5, 3)
    state = torch.get_rng_state()
    assert_matches_eager(model, x, backend="eager")
    with pytest.raises(AssertionError, match=label):
        assert_matches_eager(model, x, backend=lambda gm, _: lambda *args: (spoil(model, gm(*args)[0]),))
    assert x.grad is model[0].weight.grad is None
    assert not model[1].running_mean.any()
    assert torch.equal(torch.get_rng_state(), state)


def test_measure_peak_counts_what_is_held_at_once(device):
    before = torch.empty(4096, device=device)

    def step(count):
        torch.empty(count, device=device)
        return torch.empty(256, device=device), torch.empty(512, device=device), before

    assert measure_peak(step, 128) == 4 * 768
    assert measure_peak(step, count=1024, device=device) == 4 * 1024
