"""A range of sizes that is shrunk to fit still holds the call that it was made for."""

import pytest
import sympy

from ac_compile.graph.ranges import Range
from ac_compile.joint import Dimension

CALL = 24


@pytest.mark.parametrize("limit", range(100, 400, 25))
def test_a_shrunk_range_holds_its_call_and_fits(limit):
    lead = Dimension(sympy.Symbol("s0"), CALL, lowest=2, highest=None, declared=False, shape_env=None)

    def peak_at(span):
        """There can be no more tiles than the low end has rows."""
        return 100 * span.high // span.low

    found = Range((lead,), lead).widened(8, 128).shrunk(peak_at, limit)
    assert found.low <= CALL <= found.high and peak_at(found) <= limit
