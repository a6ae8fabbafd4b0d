"""A size that is marked as dynamic with no upper bound is held to the budget like any other."""

import math
import sys

import pytest
import torch
from helpers import leaf
from torch._dynamo.utils import counters

import ac_compile
from ac_compile.testing import measure_peak

BUDGET = 250_000


def loss(x, w):
    return (x @ w).sin().cos().tanh().sum()


def marked(rows, **ends):
    x = torch.randn(rows, 4)
    torch._dynamo.mark_dynamic(x, 0, **ends)
    return x


def compiled(compiler="aot_eager"):
    return torch.compile(loss, backend=ac_compile.backend(BUDGET, compiler=compiler, tiling=False))


@pytest.mark.parametrize("ends", [{}, {"min": 4, "max": math.inf}, {"min": 4, "max": sys.maxsize}], ids=str)
def test_larger_sizes_keep_to_the_budget(ends):
    run, w = compiled(), leaf(4, 48)
    for x in (marked(50, **ends), marked(290, **ends)):  # The first fits as it is.
        found, expected = (torch.autograd.grad(each(x, w), w) for each in (run, loss))
        torch.testing.assert_close(found, expected)
        assert measure_peak(lambda x=x: torch.autograd.grad(run(x, w), w)) <= BUDGET
    with pytest.raises(ac_compile.BudgetError):
        run(marked(5000, **ends), w)


@pytest.mark.slow
def test_code_from_the_cache_is_guarded_too():
    args = marked(50, min=4, max=math.inf), leaf(4, 48)
    for _ in range(2):
        torch.compiler.reset()
        hits, run = counters["aot_autograd"]["autograd_cache_hit"], compiled("inductor")
        run(*args).backward()
    assert counters["aot_autograd"]["autograd_cache_hit"] > hits
    with pytest.raises(ac_compile.BudgetError):
        run(torch.randn(5000, 4), args[1])
