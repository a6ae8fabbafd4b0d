import contextlib
import random

import pytest
from eager_checks import TOOLS, with_recompute
from hypothesis import Phase, example, given, seed
from hypothesis import strategies as st
from programs import Statement, differences, observe, programs
from properties import quick

from ac_compile import allow_mutation_on_saved_tensors
from ac_compile.eager import generators, snapshot


def coin_policy(share, flips):
    coin = random.Random(flips)
    return lambda op, *args, **kwargs: coin.random() < share


policies = st.one_of(st.just([]), st.builds(coin_policy, st.sampled_from([0.1, 0.5]), st.integers(0, 99)))
tools = st.sampled_from(TOOLS)


def check(statements, outer, inner, policy, device="cpu"):
    """The whole program goes through `outer`, if any, and each of its regions through `inner`."""

    def differing():
        found, _ = observe(
            statements,
            lambda function, *values: inner(function, policy)(*values),
            lambda module: outer(module, policy) if outer else module,
            device,
        )
        return differences(found, observe(statements, device=device)[0])

    try:
        assert not differing()
    except RuntimeError as error:
        # A write outside every region, to what a region has read, is refused unless it is allowed.
        if outer or not any(map(is_unguarded_write, statements)) or "in-place" not in str(error):
            raise
        with allow_mutation_on_saved_tensors():
            assert not differing()


def is_unguarded_write(statement):
    return not isinstance(statement, tuple) and statement.op.startswith(("write_buffer", "write_input"))


def test_any_program_trains_bitwise_like_plain_eager(device):
    @seed(1)
    @quick(60)
    @given(programs, st.none() | tools, tools, policies)
    @example(((Statement("read_input", 0, 0),), Statement("write_input", 0, 0)), None, with_recompute, [])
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
