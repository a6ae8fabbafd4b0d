import warnings

import pytest
import torch
from helpers import COMPILERS, Blocks, checkpoint, leaf, plan_and_peak, train_step

import ac_compile
from ac_compile.testing import assert_matches_eager, measure_peak

pytestmark = pytest.mark.usefixtures("briefly")


def floor_at(model, length):
    backend = ac_compile.backend("min", compiler="aot_eager", tiling=False)
    plan, _ = plan_and_peak(model, backend, torch.randn(length, 16), dynamic=False)
    torch.compiler.reset()
    return plan.peak


@pytest.mark.parametrize(
    "lengths",
    [
        [17, 33, 70, 130, 260, 400, 520, 770, 1030, 1540, 2048],
        [2048, 17, 1500, 2047, 40, 1025, 700, 18, 300, 1024],
    ],
    ids=["rising", "shuffled"],
)
def test_every_length_holds_the_budget_within_the_limit_on_recompiles(lengths):
    model = Blocks(depth=5)
    budget = floor_at(model, 2048) + 4096
    run = torch.compile(
        model, backend=ac_compile.backend(budget, compiler="aot_eager", tiling=False), fullgraph=True
    )
    for length in lengths:
        x = torch.randn(length, 16)
        with ac_compile.record_plans() as plans:
            train_step(run, model, x)
        assert measure_peak(train_step, run, model, x) <= plans[0].peak <= budget
        assert length > 300 or not plans[0].recomputed, "a short batch pays for the longest"
        assert length < 1500 or plans[0].recomputed


@pytest.mark.full_search
def test_only_what_cannot_fit_is_refused():
    """It takes the search to find the same floor at neighbouring sizes."""
    model = Blocks(depth=2)
    backend = ac_compile.backend(floor_at(model, 700) + 64, compiler="aot_eager", tiling=False)
    run = torch.compile(model, backend=backend, dynamic=True)
    run(torch.randn(690, 16))
    with pytest.raises(ac_compile.BudgetError):
        run(torch.randn(720, 16))
    assert all(run(torch.randn(length, 16)).isfinite() for length in (700, 699, 695, 600))


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_declared_maximum_is_planned_for(compiler):
    model, x = Blocks(), torch.randn(320, 16)
    torch._dynamo.mark_dynamic(x, 0, min=300, max=1000)  # Inductor itself guards on sums of 4,096 terms.
    run = torch.compile(model, backend=ac_compile.backend("1MB", compiler=compiler))
    train_step(run, model, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert 800_000 < measure_peak(train_step, run, model, torch.randn(1000, 16)) <= 10**6


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_backward_gets_a_size_that_it_sees_only_inside_an_expression(compiler):
    def function(x):
        longer = torch.cat([x, x[1:]]).exp()
        return checkpoint(lambda a: (a * torch.rand_like(a)).flatten().sin() / x.shape[0], longer)

    assert_matches_eager(function, leaf(5, 3), backend=ac_compile.backend(compiler=compiler), dynamic=True)


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        (lambda x: x[x[:, 0] > 0], "counted as 50, its known bound"),
        (lambda x: x[:1].repeat_interleave((x[0, :1] * 0 + 3).long(), 0), "an assumption"),
    ],
)
def test_the_plan_says_what_it_took_a_data_dependent_size_to_be(rows, note):
    backend = ac_compile.backend("1GB", compiler="aot_eager")
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        ac_compile.record_plans() as plans,
    ):
        torch.compile(lambda x, w: (rows(x) * w).sin().sum(), backend=backend, fullgraph=True)(
            torch.randn(50, 4), leaf(4)
        )
    assert note in str(plans[0])


@pytest.mark.parametrize("budget", ["1TiB", "90%", "min"])
def test_a_size_in_the_billions(budget):
    with torch._subclasses.FakeTensorMode():
        x, w = torch.empty(3 * 10**9), leaf(1)
        backend = ac_compile.backend(budget, compiler="aot_eager", on_miss="warn", tiling=False)
        with ac_compile.record_plans() as plans, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.compile(lambda x, w: (x * w).sin().sum(), backend=backend, dynamic=True)(x, w)
    assert plans[0].peak >= 2 * x.nbytes
