"""Checks for users' CI: op counts, agreement with eager, and measured peaks. For any partitioner."""

from .counts import assert_op_counts, count_ops
from .matching import assert_matches_eager
from .peak import measure_peak

__all__ = ["assert_matches_eager", "assert_op_counts", "count_ops", "measure_peak"]
