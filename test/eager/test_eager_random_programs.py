import contextlib
import random

import pytest
from eager_checks import TOOLS, with_recompute
from hypothesis import Phase, given, seed
from hypothesis import strategies as st
from programs import differences, observe, programs
from properties import quick

from ac_compile.eager import generators, snapshot


def coin_policy(share, flips):
    coin = random.Random(flips)
    return lambda op, *args, **kwargs: coin.random() < share


policies = st.one_of(st.just([]), st.builds(coin_policy, st.sampled_from([0.1, 0.5]), st.integers(0, 99)))
tools = st.sampled_from(TOOLS)


def check(statements, outer, inner, policy, device="cpu"):
    """The whole program goes through `outer`, if any, and each of its regions through `inner`."""
    expected, _ = observe(statements, device=device)
    found, _ = observe(
        statements,
        lambda function, *values: inner(function, policy)(*values),
        lambda module: outer(module, policy) if outer else module,
        device,
    )
    assert not differences(found, expected)


def test_any_program_trains_bitwise_like_plain_eager(device):
    @seed(1)
    @quick(60)
    @given(programs, st.none() | tools, tools, policies)
    def holds(statements, outer, inner, policy):
        check(statements, outer, inner, policy, device)

    holds()


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        pytest.param(
            generators, "rewound", lambda states: contextlib.nullcontext(), id="replays draw afresh"
        ),
        pytest.param(
            snapshot,
            "copy_bytes",
            lambda storage, start, end: storage[start:end],
            id="old values are not copied",
        ),
    ],
)
def test_the_property_catches_a_planted_fault(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)

    @seed(1)
    @quick(100, phases=[Phase.generate], report_multiple_bugs=False)
    @given(programs)
    def holds(statements):
        check(statements, with_recompute, with_recompute, [])

    with pytest.raises(AssertionError, match=r"\.grad"):
        holds()
