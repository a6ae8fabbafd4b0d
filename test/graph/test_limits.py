"""The faults that docs/guarantees.md lists: each shows with no partitioner, and its workaround works."""

from functools import partial

import pytest
import torch
from helpers import checkpoint, leaf
from torch import nn

import ac_compile
from ac_compile.api import registered

ours = ac_compile.backend("min", compiler="aot_eager")


def own_generator():
    generator = torch.Generator().manual_seed(3)
    return lambda x: (x * torch.rand(4, 4, generator=generator)).tanh()


def spectral_norm():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    nn.init.normal_(layer.parametrizations.weight.original)  # So that its iteration has far to go.
    return layer


def gradient(make, region=lambda body, x: body(x), backend=None):
    torch.compiler.reset()
    torch.manual_seed(0)
    body, x = make(), leaf(4, 4)

    def function(x):
        return region(body, x).sin().sum()

    return torch.autograd.grad((torch.compile(function, backend=backend) if backend else function)(x), x)[0]


@pytest.mark.assumption
@pytest.mark.parametrize("make", [own_generator, spectral_norm])
def test_a_region_that_dynamo_cannot_trace(make):
    expected = gradient(make)
    if torch.allclose(gradient(make, checkpoint, "eager"), expected):
        pytest.skip("this torch traces the region")
    with pytest.warns(UserWarning, match="runs under torch's eager checkpointing"):
        gradient(make, checkpoint, partial(registered, options={"compiler": "aot_eager"}))
    with pytest.warns(UserWarning, match="outside the budget"):
        torch.testing.assert_close(gradient(make, checkpoint, ours), expected)
    torch.testing.assert_close(gradient(make, checkpoint, ac_compile.backend(compiler="aot_eager")), expected)
    torch.testing.assert_close(gradient(make, backend=ours), expected)
    torch.testing.assert_close(gradient(make, partial(ac_compile.checkpoint, policy_fn=[])), expected)


@pytest.mark.assumption
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_such_a_region_runs_once_when_there_is_no_graph_at_all(use_reentrant):
    body, x = own_generator(), leaf(4, 4)
    function = torch.compile(lambda x: checkpoint(body, x, use_reentrant=use_reentrant), backend=ours)
    with pytest.warns(UserWarning, match="outside the budget"):
        function(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(own_generator()(x).sum(), x)[0])


@pytest.mark.assumption
@pytest.mark.parametrize("on_miss", ["raise", "warn"])
def test_running_out_of_recompiles_does_not_drop_the_budget_in_silence(on_miss):
    backend = ac_compile.backend("1GiB", compiler="aot_eager", on_miss=on_miss)
    function = torch.compile(lambda x: x.sin().sum(), backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        with ac_compile.record_plans() as plans:
            function(leaf(2)), function(leaf(3))
        assert len(plans) == 2
        told = pytest.raises(RuntimeError, match="out of recompiles")
        with told if on_miss == "raise" else pytest.warns(UserWarning, match="out of recompiles"):
            function(leaf(4))


def test_sibling_regions_that_share_a_float():
    norm, x = nn.RMSNorm(4, eps=1e-3), leaf(6, 4)

    def function(x):
        return checkpoint(norm, checkpoint(norm, x).cos())

    try:
        torch.compile(function, backend="eager", dynamic=True)(x)
    except AssertionError as error:
        assert "lift_tracked_freevar_to_input" in str(error)
    else:
        pytest.skip("this torch traces the regions")
    torch.compiler.reset()
    torch._dynamo.mark_dynamic(x, 0)
    torch.testing.assert_close(torch.compile(function, backend=ours, fullgraph=True)(x), function(x))
