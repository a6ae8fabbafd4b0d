"""The property that every random program must have under any budget."""

import gc
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from programs import differences, no_region, observe, torch_region

import ac_compile
from ac_compile.planner import search
from ac_compile.report import growth
from ac_compile.testing import measure_peak

budgets = st.one_of(st.just("min"), st.none(), st.integers(35, 100).map("{}%".format))


def quick(examples, **more):
    return settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck), **more
    )


def speed_up_tracing():
    """For a whole process. Tracing makes millions of objects, often inside a profiler that takes a peak."""
    gc.set_threshold(50_000)
    torch.autograd._enable_record_function(False)  # The allocator's events still come.


@contextmanager
def brief_search():
    """Any schedule must be right, so a brief search tests as much as a long one."""
    with (
        mock.patch.multiple(search, MOST_SMALL_MOVES=10_000, MOVES_PER_OP=50),
        mock.patch.object(growth, "MOVES", 15_000),
    ):
        yield


def run_briefly(function, *args):
    """For work that is sent to another process."""
    with brief_search():
        return function(*args)


def check(statements, budget, tagged=True, device="cpu"):
    torch.compiler.reset()
    expected, _ = observe(statements, device=device)
    backend = ac_compile.backend(budget, compiler="aot_eager", on_miss="warn")
    with (
        ac_compile.record_plans() as plans,
        warnings.catch_warnings(record=True) as caught,
        # Without this, torch drops unused draws before any partitioner sees them.
        torch._inductor.config.patch(fallback_random=True),
        brief_search(),
    ):
        warnings.simplefilter("always")
        found, step = observe(
            statements,
            torch_region if tagged else no_region,
            lambda module: torch.compile(module, backend=backend, fullgraph=True),
            device,
        )
    assert not (differing := differences(found, expected)), differing
    (plan,) = plans
    missed = any("cannot be met" in str(warning.message) for warning in caught)
    assert missed == (budget is not None and plan.peak > plan.budget)
    assert (peak := measure_peak(step)) <= plan.peak, (peak, plan.peak)
