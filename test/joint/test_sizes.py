"""Sizes over a range of shapes, against Python's own arithmetic at every shape in the range."""

import itertools
import math
import random

import pytest
import sympy
import torch
from helpers import leaf
from torch.utils._sympy import functions as fn

import ac_compile
from ac_compile.joint import Sizes
from ac_compile.testing import measure_peak

A, B = (sympy.Symbol(name, integer=True, nonnegative=True) for name in ("s0", "s1"))
# Each as torch writes it, and as Python runs it.
OPERATIONS = [
    (lambda x, y: x + y, lambda x, y: x + y),
    (lambda x, y: x - y, lambda x, y: x - y),
    (lambda x, y: x * y, lambda x, y: x * y),
    (fn.FloorDiv, lambda x, y: x // y),
    (lambda x, y: y * fn.FloorDiv(x, y), lambda x, y: y * (x // y)),
    (fn.PythonMod, lambda x, y: x % y),
    (fn.Max, max),
    (fn.Min, min),
    (lambda x, y: sympy.Abs(x - y), lambda x, y: abs(x - y)),
    (lambda x, y: fn.CeilToInt(fn.IntTrueDiv(x, y)), lambda x, y: math.ceil(x / y)),
    (lambda x, y: sympy.Piecewise((x, A > 9), (y, True)), None),
]


def random_size(rng, depth):
    """An expression, and a function of the two symbols that computes it."""
    if depth == 0:
        number = rng.randint(2, 5)
        return rng.choice(
            [(A, lambda a, b: a), (B, lambda a, b: b), (sympy.Integer(number), lambda a, b: number)]
        )
    (x, left), (y, right) = (random_size(rng, rng.randrange(depth)) for _ in range(2))
    if y == 0:
        return x, left
    symbolic, plain = rng.choice(OPERATIONS)
    if plain is None:
        return symbolic(x, y), lambda a, b: (left if a > 9 else right)(a, b)
    return symbolic(x, y), lambda a, b: plain(left(a, b), right(a, b))


def values_of(function, ranges):
    """At each shape where it can run."""
    values = {}
    for shape in itertools.product(*(range(low, high + 1) for low, high in ranges)):
        try:
            values[shape] = function(*shape)
        except ZeroDivisionError:
            continue
    return values


def test_random_sizes_are_never_above_their_bound_and_mostly_reach_it():
    rng, reached = random.Random(0), []
    while len(reached) < 250:
        ranges = [(rng.randint(0, 4), rng.randint(4, 24)) for _ in range(2)]
        size, function = random_size(rng, 4)
        sizes, values = Sizes(dict(zip((A, B), ranges, strict=True))), values_of(function, ranges)
        at_top, most = sizes(size), sizes.most(size)
        if values:
            assert at_top == values.get(tuple(high for _, high in ranges), at_top), (size, ranges)
            assert most >= max(values.values()), (size, ranges)
            reached.append(most == max(values.values()))
    assert sum(reached) > 0.9 * len(reached)


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ((fn.FloorDiv(A, 4), fn.FloorDiv(A, fn.FloorDiv(A, 4)), 8), 8 * 10**6),
        ((fn.FloorDiv(B, 4), fn.FloorDiv(A, fn.FloorDiv(B, 4)), 8), 8 * 10**6),
        ((A, fn.FloorDiv(128 * fn.FloorDiv(A, 4), A)), 32 * 10**6),
        ((fn.FloorDiv(A, fn.FloorDiv(A, 4)),), 7),
        ((A + fn.PythonMod(-A, 64),), 10**6),
        ((A * B - B,), 10**12 - 10**6),
    ],
    ids=str,
)
def test_reshapes_and_padding_are_not_overcounted_in_a_wide_range(shape, most):
    assert Sizes({A: (2, 10**6), B: (0, 10**6)}).most_elements(shape) == most


def merged_in_fours(x, lengths, w):
    return (x @ w).reshape(x.shape[0] // 4, 4, -1).flip(0).reshape(x.shape[0], -1).sin().sum()


def without_a_prefix(x, prefix, w):
    return (x[prefix.shape[0] :].repeat(1, 16) @ w.repeat(16, 16)).sin().sum()


@pytest.mark.parametrize("function", [merged_in_fours, without_a_prefix])
def test_a_plan_holds_at_each_size_that_its_graph_accepts(function):
    run = torch.compile(function, backend=ac_compile.backend("1GiB", compiler="aot_eager"), dynamic=True)
    w = leaf(8, 8)
    for rows, others in ((256, 120), (240, 3), (672, 2)):
        args = torch.randn(rows, 8), torch.randn(others), w
        with ac_compile.record_plans() as plans:
            found = torch.autograd.grad(run(*args), w)
        torch.testing.assert_close(found, torch.autograd.grad(function(*args), w))
        assert measure_peak(lambda args=args: torch.autograd.grad(run(*args), w)) <= plans[0].peak


def test_a_reshape_by_another_tensors_size_is_not_counted_as_both_at_their_largest():
    def in_groups(x, groups, w):
        return (x @ w).reshape(groups.shape[0], -1, 8).sin().cos().sum()

    run = torch.compile(in_groups, backend=ac_compile.backend("min", compiler="aot_eager"), dynamic=True)
    args = torch.randn(1024, 8), torch.randn(256), leaf(8, 8)
    with ac_compile.record_plans() as plans:
        run(*args)
    measured = measure_peak(lambda: torch.autograd.grad(run(*args), args[-1]))
    assert measured <= plans[0].peak <= 1.25 * measured
