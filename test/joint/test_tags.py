import warnings
from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from helpers import assert_peak_near_eagers, aten, checkpoint, leaf, policy
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.utils.checkpoint import checkpoint as imported_checkpoint

import ac_compile
from ac_compile import Partitioner
from ac_compile.graph import run_as_it_is
from ac_compile.testing import assert_matches_eager, assert_op_counts, count_ops

pytestmark = pytest.mark.assumption
mm = aten.mm.default


def gate(x, y):
    return torch.sigmoid(torch.matmul(x, y))


def by_full_name(x, y):
    return torch.utils.checkpoint.checkpoint(gate, torch.sin(x), y, use_reentrant=False)


def by_imported_name(x, y):
    return imported_checkpoint(gate, torch.sin(x), y, use_reentrant=False)


def reentrant(x, y):
    return imported_checkpoint(gate, torch.sin(x), y, use_reentrant=True, preserve_rng_state=False)


def two_regions(x, y):
    return checkpoint(gate, torch.sin(checkpoint(gate, torch.sin(x), y)), y)


def assert_repeats_save_memory(function, device="cpu", **options):
    """Op counts cannot show when a repeat runs. `function(x, y)` keeps its shape, so it can run in a row."""
    is_reentrant = function is reentrant  # It takes no `autograd.grad`.

    def in_a_row(x, y):
        for _ in range(4):
            x = (by_full_name if is_reentrant and not torch.compiler.is_compiling() else function)(x, y)
        return x

    assert_peak_near_eagers(in_a_row, leaf(256, 8, device=device), leaf(8, 8, device=device), **options)


def counting(op, forward, backward, **options):
    return aot_autograd(
        fw_compiler=partial(count_ops, op=op, freq=forward),
        bw_compiler=partial(count_ops, op=op, freq=backward),
        partition_fn=Partitioner(),
        **options,
    )


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [(by_full_name, 1, 3), (by_imported_name, 1, 3), (reentrant, 1, 3), (two_regions, 2, 6)],
)
def test_a_region_is_recomputed(device, function, forward, backward):
    args = leaf(4, 4, device=device), leaf(4, 4, device=device)
    assert_matches_eager(function, *args, backend=counting(mm, forward, backward), fullgraph=True)
    assert_repeats_save_memory(function, device=device)


class Checkpointed(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return checkpoint(self.body, torch.sin(x))


def test_a_module_is_recomputed(device):
    model = Checkpointed(nn.Linear(8, 8), nn.Sigmoid()).to(device)
    assert_matches_eager(model, leaf(8, 8, device=device), backend=counting(aten.sigmoid.default, 1, 1))
    assert_repeats_save_memory(lambda x, _: model(x), device)


def test_tags_hold_across_decompositions(device):
    model = Checkpointed(nn.Linear(8, 8), nn.GELU()).to(device)
    backend = counting(
        [aten.erf.default, aten.addmm.default], [1, 1], [1, 1], decompositions=select_decomp_table()
    )
    assert_matches_eager(model, leaf(8, 8, device=device), backend=backend)
    decomposing = aot_autograd(
        fw_compiler=run_as_it_is, partition_fn=Partitioner(), decompositions=select_decomp_table()
    )
    assert_repeats_save_memory(lambda x, _: model(model(x)), device, backend=decomposing)


def test_without_tags_or_budget_no_matmul_is_repeated():
    assert_op_counts(
        lambda x, y: gate(gate(x, y), y), leaf(4, 4), leaf(4, 4), forward={mm: 2}, backward={mm: 4}
    )


def test_what_passes_between_adjacent_regions_is_saved():
    def function(x, y):
        return checkpoint(lambda a: (a @ y).tanh(), checkpoint(lambda a: a.sin() @ y, x))

    assert_op_counts(function, leaf(4, 4), leaf(4, 4), backward={mm: 5, aten.sin.default: 1})
    assert_repeats_save_memory(function)


def test_the_innermost_policy_wins():
    def function(x, y):
        inner = partial(checkpoint, gate, context_fn=policy(mm="MUST_SAVE"))
        return checkpoint(lambda a: gate(inner(a.cos(), y), y), x)

    assert_op_counts(function, leaf(4, 4), leaf(4, 4), backward={mm: 5, aten.cos.default: 1})
    assert_repeats_save_memory(function)


@pytest.mark.parametrize(
    ("wish", "budget", "repeated"),
    [
        ("MUST_SAVE", "min", 0),
        ("PREFER_SAVE", None, 0),
        ("PREFER_SAVE", "min", 1),
        ("MUST_RECOMPUTE", "1GB", 1),
        ("PREFER_RECOMPUTE", None, 1),
        ("PREFER_RECOMPUTE", "1GB", 0),
    ],
)
def test_must_always_holds_and_prefer_yields_to_a_budget(wish, budget, repeated):
    def function(x, w, v):
        first = checkpoint(
            lambda a: torch.addmm(w[0], a, w).sin().sum(1, keepdim=True), x, context_fn=policy(addmm=wish)
        )
        return ((first * x) @ v).sin().sum()

    args = leaf(256, 2), leaf(2, 64), leaf(2, 64)
    assert_op_counts(
        function, *args, backward={aten.addmm.default: repeated}, partition_fn=Partitioner(budget)
    )


@pytest.mark.skipif(
    not hasattr(torch.utils.checkpoint.CheckpointPolicy, "MUST_CPU_OFFLOAD"),
    reason="no offload policy in this torch",
)
def test_an_offload_policy_saves_and_warns_once():
    def function(x, y):
        return checkpoint(lambda a: gate(gate(a, y), y), x, context_fn=policy(mm="MUST_CPU_OFFLOAD"))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_op_counts(function, leaf(4, 4), leaf(4, 4), backward={mm: 4})
    assert sum("CPU_OFFLOAD policy" in str(warning.message) for warning in caught) == 1


def emitted(function, *args):
    """The code of both graphs, without the noise of freed names and of the op namespace."""
    code = []

    def partition(*inputs, **options):
        graphs = Partitioner()(*inputs, **options)
        code.extend(graph.code for graph in graphs)
        return graphs

    assert_op_counts(function, *args, forward={aten.conv1d: 0}, partition_fn=partition)
    lines = (
        line.split(";")[0].replace("torch.ops.", "").replace(", pin_memory = False", "")
        for line in "\n".join(code).splitlines()
    )
    return "\n".join(line for line in lines if line.strip() and "detach" not in line)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="node names differ between versions")
class TestSnapshots(pytest.importorskip("expecttest").TestCase):
    def test_a_region(self):
        found = emitted(lambda x, y: checkpoint(lambda a: (a @ y).sin(), x), leaf(4, 4), leaf(4, 4))
        self.assertExpectedInline(
            found,
            """\
def forward(self, primals_1, primals_2):
    mm = aten.mm.default(primals_1, primals_2)
    sin = aten.sin.default(mm)
    return (sin, primals_1, primals_2)
def forward(self, primals_1, primals_2, tangents_1):
    mm = aten.mm.default(primals_1, primals_2)
    cos = aten.cos.default(mm)
    mul = aten.mul.Tensor(tangents_1, cos)
    t = aten.t.default(primals_1)
    mm_1 = aten.mm.default(t, mul)
    t_1 = aten.t.default(primals_2)
    mm_2 = aten.mm.default(mul, t_1)
    return (mm_2, mm_1)""",
        )

    def test_a_replayed_draw(self):
        found = emitted(lambda x: checkpoint(lambda a: a * torch.rand_like(a), x), leaf(4))
        self.assertExpectedInline(
            found,
            """\
def forward(self, primals_1):
    rand_like = higher_order.run_and_save_rng_state(aten.rand_like.default, primals_1)
    rand_like_rng_state = rand_like[0]
    rand_like_result = rand_like[1]
    return (mul, primals_1, rand_like_rng_state)
def forward(self, primals_1, rand_like_rng_state, tangents_1):
    rand_like = higher_order.run_with_rng_state(rand_like_rng_state, aten.rand_like.default, primals_1)
    return (mul_1,)""",
        )

    def test_an_input_that_is_overwritten(self):
        def function(x, scale):
            out = checkpoint(lambda a: a * (scale + 1), x)
            scale.mul_(2)
            return out

        self.assertExpectedInline(
            emitted(function, leaf(4), torch.rand(4)),
            """\
def forward(self, primals_1, primals_2):
    primals_2_old = ac_compile.snapshot.default(primals_2, False)
    add = aten.add.Tensor(primals_2, 1)
    mul = aten.mul.Tensor(primals_1, add)
    mul_1 = aten.mul.Tensor(primals_2, 2)
    copy_ = aten.copy_.default(primals_2, mul_1)
    return (mul, primals_2_old)
def forward(self, primals_2_old, tangents_1):
    add = aten.add.Tensor(primals_2_old, 1)
    mul_2 = aten.mul.Tensor(tangents_1, add)
    return (mul_2, None)""",
        )


@pytest.mark.slow
class TestThroughInductor:
    @pytest.fixture
    def graphs(self, monkeypatch):
        """The forward and backward graphs' op names, as Inductor is handed them."""
        from ac_compile.inductor._torch import calling as inductor
        from ac_compile.joint._torch import ops

        seen, compile_inner = [], inductor.compile_inner

        def spy(module, *args, **kwargs):
            seen.append(
                [ops.name_of(ops.operator_of(n)) for n in module.graph.nodes if n.op == "call_function"]
            )
            return compile_inner(module, *args, **kwargs)

        monkeypatch.setattr(inductor, "compile_inner", spy)
        with torch._functorch.config.patch(enable_autograd_cache=False):
            yield seen

    def test_two_regions_that_draw(self, device, graphs):
        def noisy(x):
            return torch.sigmoid(torch.rand_like(x) * x) * x

        assert_matches_eager(
            lambda x: checkpoint(noisy, checkpoint(noisy, x).sin()), leaf(4, 4, device=device)
        )
        assert [sum(name.startswith("rand") for name in graph) for graph in graphs] == [2, 2]
        assert_repeats_save_memory(lambda x, _: checkpoint(noisy, x).sin(), device, compiler="inductor")

    def test_chained_matmuls(self, device, graphs):
        args = leaf(4, 4, device=device), leaf(4, 4, device=device)
        assert_matches_eager(lambda x, y: checkpoint(lambda a, b: gate(a @ b, b), x, y), *args)
        assert [graph.count("mm") for graph in graphs] == [2, 6]
        assert_repeats_save_memory(
            partial(checkpoint, lambda a, b: gate(a @ b, b)), device, compiler="inductor"
        )

    @pytest.mark.parametrize("fallback", [False, True])
    def test_the_gradient_has_the_outputs_dropout_mask(self, device, graphs, fallback):
        layers = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)).to(device)
        run = torch.compile(
            partial(checkpoint, layers), backend=ac_compile.backend(), options={"fallback_random": fallback}
        )
        out = run(torch.randn(1, 64, device=device))
        out.sum().backward()
        assert 0 < (out != 0).sum() < 64
        assert torch.equal(layers[0].bias.grad, 2.0 * (out[0] != 0))
        draw = "native_dropout" if fallback else "inductor_random"
        assert [graph.count(draw) for graph in graphs] == [1, 1]
