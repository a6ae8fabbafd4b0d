"""Which elementwise results Inductor is made to store."""

import pytest

from ac_compile.emit.deferring import not_deferrable
from ac_compile.planner import Buffer, Op, Problem
from ac_compile.planner.simulator import Simulator


@pytest.mark.parametrize(("size", "stored"), [(16, {2}), (64, set())])
def test_a_result_is_stored_only_if_it_is_smaller_than_what_it_frees(size, stored):
    """The plan has the first loop's result stay in registers, so it counts no memory for it."""
    given, folded = Buffer(16), Buffer(size, traffic=1.0, foldable=True)
    ops = (
        Op(once=True),
        Op(writes=(0, 1)),
        Op(reads=(0, 1), writes=(2,), loop=4),
        Op(reads=(2,), writes=(3,), loop=4),
        Op(reads=(3,), once=True),
        Op(once=True),
    )
    problem = Problem(ops, (given, given, folded, Buffer(32)), boundary=4)
    assert not_deferrable(problem, Simulator(problem).simulate(range(len(ops)))) == stored
