import pickle
import subprocess
import sys
from types import SimpleNamespace
from uuid import uuid4

import pytest
import torch
from helpers import COMPILERS, Blocks, checkpoint, leaf, plan_and_peak, train_step
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

import ac_compile
from ac_compile import BudgetError, Partitioner
from ac_compile.budget import parse_budget
from ac_compile.graph import caching, run_as_it_is
from ac_compile.graph._torch import aot
from ac_compile.graph.frontiers import Frontiers
from ac_compile.inductor._torch import calling as inductor
from ac_compile.testing import assert_matches_eager, measure_peak
from ac_compile.versions import require_supported

pytestmark = pytest.mark.usefixtures("briefly")


def eager_backend(budget=None, **options):
    return ac_compile.backend(budget, compiler="aot_eager", **options)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (4096, 4096),
        (6e9, 6 * 10**9),
        ("4096", 4096),
        ("6gb", 6 * 10**9),
        ("6G", 6 * 10**9),
        ("6 GiB", 6 * 2**30),
        (" 1.5\u00a0mib\n", 3 * 2**19),
        ("500 MB", 500 * 10**6),
        ("2Ki", 2048),
    ],
)
def test_sizes_are_read_as_people_write_them(given, expected):
    assert parse_budget(given).nbytes == expected


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("6 potatoes", "not an amount of memory"),
        (-1, "not above zero"),
        ("-1GB", "negative"),
        (0, '"min"'),
        ("0%", '"min"'),
        (True, "is a bool"),
        (0.5, 'Write "50%"'),
        ("0.5", 'Write "50%"'),
        (6.5, '"6.5GiB"'),
        ("1,5GB", "comma"),
        (float("nan"), "not a finite"),
        ([1], "is a list"),
        ("", "not an amount"),
    ],
)
@pytest.mark.parametrize("make", [ac_compile.backend, Partitioner])
def test_a_bad_budget_is_refused_at_once_by_name(make, given, advice):
    with pytest.raises((TypeError, ValueError), match=advice) as error:
        make(given)
    assert repr(given) in str(error.value)


@pytest.mark.parametrize("option", [{"compiler": "tvm"}, {"on_miss": "shrug"}, {"tiling": "no"}])
def test_a_bad_argument_is_refused_at_once_by_name(option):
    with pytest.raises(ValueError, match=repr(*option.values())):
        ac_compile.backend(**option)


@pytest.mark.parametrize(
    ("options", "message"), [({"budgte": "50%"}, "'budgte'.*Did you mean 'budget'"), ({"budget": 0.5}, "50%")]
)
def test_the_registered_backend_refuses_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        torch.compile(torch.sin, backend="ac_compile", options=options)(leaf(3))


@pytest.mark.assumption
def test_the_registered_backend_takes_our_arguments_as_options():
    options = {"budget": "60%", "compiler": "aot_eager"}
    plan, peak = plan_and_peak(Blocks(), "ac_compile", torch.randn(512, 16), options=options)
    assert plan.recomputed
    assert peak <= plan.budget


@pytest.mark.assumption
@pytest.mark.full_search
@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_budget_holds_and_the_plan_knows_its_peak(device, compiler):
    model, x = Blocks(depth=6, dropout=0.1).to(device), torch.randn(1024, 16, device=device)
    usual, usual_peak = plan_and_peak(model, ac_compile.backend(compiler=compiler), x)
    plan, peak = plan_and_peak(model, ac_compile.backend(usual_peak // 2, compiler=compiler), x)
    assert usual.budget is None
    assert usual_peak <= usual.peak <= 1.02 * usual_peak
    assert peak <= plan.peak <= min(1.02 * peak, plan.budget)
    assert plan.budget == usual_peak // 2


@pytest.mark.parametrize("compiler", COMPILERS)
def test_scratch_space_counts(device, compiler):
    layers = [
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 2, 3),
        nn.Flatten(0),
    ]
    model, x = nn.Sequential(*layers).to(device), torch.randn(4, 3, 32, 32, device=device)
    model.register_forward_hook(lambda module, args, out: out.square().mean())
    plan, peak = plan_and_peak(model, ac_compile.backend("min", compiler=compiler), x)
    assert peak <= plan.peak <= 1.08 * peak


def test_a_percentage_is_of_the_peak_with_no_budget_and_no_tags():
    model, x = Blocks(), torch.randn(512, 16)
    usual, measured = plan_and_peak(model, eager_backend(), x)
    assert usual.peak == pytest.approx(measured, rel=1e-3)
    with ac_compile.record_plans() as plans:
        torch.compile(lambda x: checkpoint(model, x), backend=eager_backend("75%"))(x)
    assert plans[0].budget == usual.peak * 3 // 4


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_miss_raises_its_own_type_and_its_floor_succeeds(compiler):
    model, x = Blocks(depth=3), torch.randn(512, 16)
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(BudgetError, match=r"(?s)1000 bytes.*float32\[512, 64\]") as error,
    ):
        torch.compile(model, backend=ac_compile.backend(1000, compiler=compiler))(x)
    floor = pickle.loads(pickle.dumps(error.value)).floor
    _, peak = plan_and_peak(model, ac_compile.backend(floor, compiler=compiler), x)
    assert peak <= floor


def test_on_miss_warn_runs_the_lowest_plan():
    model, x = Blocks(), torch.randn(512, 16)
    lowest, _ = plan_and_peak(model, eager_backend("min"), x)
    with pytest.warns(UserWarning, match="cannot be met"):
        _, peak = plan_and_peak(model, eager_backend(1000, on_miss="warn"), x)
    assert peak <= lowest.peak == lowest.budget


def test_a_bare_partitioner_holds_its_budget():
    backend = aot_autograd(fw_compiler=run_as_it_is, partition_fn=Partitioner("60%"))
    plan, peak = plan_and_peak(Blocks(), backend, torch.randn(512, 16))
    assert plan.recomputed
    assert peak <= plan.budget


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", COMPILERS)
def test_inference_and_graphs_with_nothing_to_save_pass_through(compiler):
    with ac_compile.record_plans() as plans, torch.no_grad():
        x = torch.randn(8)
        torch.testing.assert_close(
            torch.compile(torch.sin, backend=ac_compile.backend(1, compiler=compiler))(x), x.sin()
        )
    assert not plans
    with ac_compile.record_plans() as plans:
        assert_matches_eager(lambda x: x + 1, leaf(8), backend=ac_compile.backend("min", compiler=compiler))
    assert plans[0].saved == plans[0].recomputed == ()


def test_record_plans_sees_a_graph_compiled_before_and_sees_it_once():
    model, x = Blocks(depth=1), torch.randn(8, 16)
    run = torch.compile(model, backend=eager_backend())
    run(x)
    with ac_compile.record_plans() as plans:
        run(x), run(x)
    assert len(plans) == 1
    assert "peak" in str(plans[0])


def test_equal_backends_share_their_compilation():
    model, x = Blocks(depth=1), torch.randn(8, 16)
    torch.compile(model, backend=eager_backend("1GB"))(x)
    with torch.compiler.set_stance("fail_on_recompile"), ac_compile.record_plans() as plans:
        torch.compile(model, backend=eager_backend(10**9))(x)
    assert plans[0].budget == 10**9


@pytest.mark.slow
def test_inductor_does_not_hoist_the_repeats_of_shared_blocks():
    model = Blocks(depth=4)

    def two_passes(x):
        total = 0
        for h in (x, x.flip(0)):
            for block in model.blocks:
                h = checkpoint(block, h)
            total = total + h.square().mean()
        return total

    x = torch.randn(1024, 16)
    run = torch.compile(two_passes, backend=ac_compile.backend())
    train_step(run, model, x)
    assert measure_peak(train_step, run, model, x) <= measure_peak(train_step, two_passes, model, x)


@pytest.mark.full_search
@pytest.mark.slow
def test_a_plan_that_inductor_overshoots_is_made_again(monkeypatch):
    from ac_compile.lift.memory import Ruler

    honest = Ruler.tensor
    monkeypatch.setattr(
        Ruler, "tensor", lambda self, tensor: (size := honest(self, tensor)) - size // 3000 * 1000
    )
    monkeypatch.setattr(caching, "_source_hash", uuid4().__str__)
    plan, peak = plan_and_peak(
        Blocks(depth=6), ac_compile.backend("1400KB", tiling=False), torch.randn(1024, 16)
    )
    assert peak <= plan.peak <= 1_400_000


@pytest.mark.assumption
@pytest.mark.slow
class TestCaches:
    def compiled_plan(self, backend, **options):
        torch.compiler.reset()
        counters.clear()
        plan, _ = plan_and_peak(Blocks(depth=2), backend, torch.randn(256, 16), **options)
        return plan, counters["aot_autograd"]["autograd_cache_hit"]

    def test_a_hit_still_gives_the_plan_and_other_settings_miss(self, monkeypatch, tmp_path):
        monkeypatch.setattr(caching, "_source_hash", lambda: str(tmp_path) + str(tmp_path.stat().st_mtime_ns))
        first, hits = self.compiled_plan(ac_compile.backend("1MB"))
        assert hits == 0
        with monkeypatch.context() as patch:
            patch.setattr(Frontiers, "plan", None)
            assert self.compiled_plan(ac_compile.backend("1MB")) == (first, 1)
        other, hits = self.compiled_plan(ac_compile.backend("2MB"))
        assert (other.budget, hits) == (2 * 10**6, 0)
        monkeypatch.setattr(caching, "_source_hash", lambda: f"newer code {tmp_path.stat().st_mtime_ns}")
        assert self.compiled_plan(ac_compile.backend("1MB"))[1] == 0

    def test_code_whose_plan_is_lost_is_compiled_and_checked_again(self, monkeypatch):
        monkeypatch.setattr(caching, "_source_hash", uuid4().__str__)
        monkeypatch.setattr(aot, "attach_to_cache_entry", lambda value: None)
        for _ in range(2):
            with pytest.raises(BudgetError):
                self.compiled_plan(ac_compile.backend(1000, tiling=False))
        assert counters["aot_autograd"]["autograd_cache_hit"]

    def test_a_graph_with_no_backward_is_not_taken_for_one_of_those(self, monkeypatch):
        for is_cached in (False, True):
            torch.compiler.reset()
            if is_cached:
                monkeypatch.setattr(inductor, "compile_inner", None)
            assert torch.compile(lambda x: x.cos(), backend=ac_compile.backend(1))(torch.zeros(4)).all()

    def test_a_hit_in_a_remote_cache_is_checked_too(self, monkeypatch):
        store = {}
        remote = SimpleNamespace(get=store.get, put=store.__setitem__)
        monkeypatch.setattr(AOTAutogradCache, "get_remote_cache", staticmethod(lambda: remote))
        monkeypatch.setattr(caching, "_source_hash", uuid4().__str__)
        with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=True):
            first, _ = self.compiled_plan(ac_compile.backend("1MB"))
            monkeypatch.setattr(
                AOTAutogradCache, "_get_tmp_dir_for_key", staticmethod(lambda key: "/nowhere")
            )
            assert self.compiled_plan(ac_compile.backend("1MB")) == (first, 1)

    def test_a_bare_partitioner_too(self):
        with torch._inductor.config.patch(custom_partitioner_fn=Partitioner("1MB")):
            first, _ = self.compiled_plan("inductor")
            assert self.compiled_plan("inductor") == (first, 1)


@pytest.mark.slow
def test_plans_do_not_depend_on_the_hash_seed(monkeypatch, request):
    script = """
import torch, ac_compile, helpers
with ac_compile.record_plans() as plans:
    backend = ac_compile.backend("50%", compiler="aot_eager")
    torch.compile(helpers.Blocks(dropout=0.1), backend=backend)(torch.randn(512, 16))
print(plans[0].peak, plans[0].saved, plans[0].recomputed)
"""
    printed = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        printed.add(
            subprocess.check_output([sys.executable, "-c", script], cwd=request.path.parents[1], text=True)
        )
    assert len(printed) == 1
    assert "tanh" in printed.pop()


@pytest.mark.parametrize("version", ["2.10.1", "2.15.0a0+git", "3.0"])
def test_an_unsupported_torch_gets_a_clear_message(version):
    with pytest.raises(ImportError, match=r"supports torch 2\.11 to 2\.14, but this is torch"):
        require_supported(version)
