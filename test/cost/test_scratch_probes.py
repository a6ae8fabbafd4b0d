"""Probes give kernels valid values. What raises on a CPU is a device-side assert on CUDA."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import aten, leaf
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from ac_compile.cost import scratch
from ac_compile.cost.calls import Call, Layout
from ac_compile.cost.dummies import has_dummies, with_dummies
from ac_compile.joint import leaves

CPU = torch.device("cpu")


def calls_of(program):
    """Of its forward and its backward, as eager makes them."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            tensors = [x for x in leaves(result) if isinstance(x, torch.Tensor)]
            calls.append(Call.made(op, args, kwargs or {}, tensors, torch.is_grad_enabled()))
            return result

    with Recorder():
        if (result := program()).requires_grad:
            result.backward(torch.ones_like(result))
    return calls


@pytest.fixture
def runs(monkeypatch):
    """Each op that a probe runs, with its error or None."""
    seen, measure = [], scratch._measure

    def watched(call, device):
        try:
            found = measure(call, device)
        except Exception as error:
            seen.append((call.name, error))
            raise
        seen.append((call.name, None))
        return found

    monkeypatch.setattr(scratch, "_measure", watched)
    scratch._probe.cache_clear()
    yield seen
    scratch._probe.cache_clear()


def first(count, *shape):
    return (torch.arange(torch.Size(shape).numel()) < count).view(shape)


def assigned(tensor, index, values):
    tensor[index] = values
    return tensor


def bags(mode, **options):
    offsets = torch.tensor([0, 10, 30, 64])
    return F.embedding_bag(torch.arange(64) % 9, leaf(40, 8), offsets, mode=mode, **options)


def grouped(left, right):
    return aten._grouped_mm(leaf(*left), leaf(*right), torch.tensor([16, 32, 64], dtype=torch.int32))


PROGRAMS = {
    "masked_scatter": [
        lambda: leaf(64, 8).masked_scatter(first(40, 64, 8), leaf(5, 8)),
        lambda: leaf(2, 32, 8).masked_scatter(first(6, 2, 32, 1), leaf(6, 8)),
        lambda: leaf(2, 32, 8).masked_scatter(first(6, 2, 32, 1).expand(-1, -1, 8), leaf(6, 8)),
        lambda: leaf(8).masked_scatter(first(9, 64, 16)[:, ::2], leaf(5)),
        lambda: leaf(64, 8).masked_scatter(first(0, 64, 8), leaf(0)),
    ],
    "repeat_interleave": [
        lambda: leaf(16, 8).repeat_interleave(torch.arange(16), 0, output_size=120),
        lambda: leaf(4, 8).repeat_interleave(torch.tensor([4]), output_size=128),
        lambda: torch.repeat_interleave(torch.arange(32).view(16, 2)[:, 0], output_size=240),
    ],
    "index_put_": [
        lambda: assigned(leaf(4, 16, 8).clone(), first(5, 4, 16), leaf(5, 8)),
        lambda: assigned(leaf(3, 16, 8).clone(), (slice(None), first(5, 16)), leaf(3, 5, 8)),
        lambda: assigned(leaf(16, 2, 8).clone(), (first(3, 16), slice(None), first(3, 8)), leaf(3, 2)),
        lambda: assigned(leaf(16, 8).clone(), first(5, 16), leaf(8)),
    ],
    "index": [
        lambda: leaf(16, 8)[first(3, 16), torch.arange(3)],
        lambda: leaf(16, 8)[first(3, 16), first(3, 8)],
    ],
    "multinomial": [lambda: torch.rand(8, 64).multinomial(48)],
    "_embedding_bag": [
        lambda: bags("sum", include_last_offset=True),
        lambda: bags("sum", per_sample_weights=leaf(64)),
        lambda: bags("mean"),
        lambda: bags("max"),
    ],
    "_grouped_mm": [lambda: grouped((64, 16), (3, 16, 32)), lambda: grouped((3, 32, 16), (16, 64))],
    "floor_divide": [lambda: torch.arange(64) // torch.arange(1, 65)],
    "nll_loss_forward": [lambda: F.cross_entropy(leaf(16, 64), torch.arange(16))],
}


@pytest.mark.parametrize("share", [1, 0.6, 0.3], ids="probed at {} of its size".format)
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_probe_raises(name, share, runs, monkeypatch):
    for program in PROGRAMS[name]:
        runs.clear()
        for call in calls_of(program):
            monkeypatch.setitem(scratch.LIMITS, "cpu", (share * scratch._footprint(call), 4e9))
            scratch.probe(call, CPU)
        assert [run for run in runs if run[1]] == []
        assert share < 1 or (name, None) in runs


def lu_solved():
    factors, pivots = torch.linalg.lu_factor(torch.randn(8, 8))
    return torch.linalg.lu_solve(factors, pivots, torch.randn(8, 2))


def segments():
    return torch.segment_reduce(leaf(8), "sum", lengths=torch.tensor([3, 5]))


@pytest.mark.parametrize(("name", "program"), [("linalg_lu_solve", lu_solved), ("segment_reduce", segments)])
def test_an_op_with_integers_of_unknown_meaning_is_not_run_and_is_allowed_room(name, program, runs):
    call = next(call for call in calls_of(program) if call.name == name)
    assert scratch.probe(call, CPU).scratch >= call.results[0].nbytes
    assert runs == []


def test_nothing_is_indexed_where_a_range_of_sizes_leaves_it_empty(runs):
    (call,) = calls_of(lambda: torch.zeros(1).expand(4, 8).index_select(0, torch.arange(3)))[-1:]
    empty = call.map(lambda x: replace(x, shape=(0, 8)) if getattr(x, "shape", ()) == (4, 8) else x)
    scratch.probe(empty, CPU)
    assert runs == []


def test_a_few_columns_of_a_huge_tensor_get_a_small_dummy(monkeypatch):
    call = calls_of(lambda: torch.ones(64, 9)[:, :8].sum(0))[-1]
    wide = call.map(lambda x: replace(x, strides=(2**20, 1)) if isinstance(x, Layout) else x)
    made = []
    monkeypatch.setattr(scratch, "with_dummies", lambda call: made.append(with_dummies(call)) or made[-1])
    scratch.probe(wide, CPU)
    (columns,) = (ran.args[0] for ran in made)
    assert not columns.is_contiguous() and columns.untyped_storage().nbytes() < 2 * columns.nbytes


@pytest.mark.parametrize(("rows", "can_run"), [(104, True), (40, False)])
def test_cuda_gets_groups_that_are_aligned_and_not_empty(rows, can_run, monkeypatch):
    """Its kernel asserts both, and a CPU's neither."""
    ends = torch.tensor([8, 16, rows], dtype=torch.int32)
    call = calls_of(lambda: aten._grouped_mm(torch.ones(rows, 16), torch.ones(3, 16, 8), ends))[-1]
    elsewhere = call.map(lambda x: replace(x, device=torch.device("cuda")))
    assert has_dummies(elsewhere) == can_run
    if can_run:
        full = torch.full
        monkeypatch.setattr(torch, "full", lambda *args, dtype, device: full(*args, dtype=dtype))
        lengths = with_dummies(elsewhere).args[2].diff(prepend=torch.zeros(1))
        assert (lengths > 0).all() and (lengths % 16 == 0).all() and lengths.sum() <= rows


@pytest.mark.slow
def test_a_probe_from_a_backward_hook_does_not_wait_for_the_devices_own_thread():
    script = Path(__file__).with_name("probe_in_a_hook.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, ["probed"]), done.stderr
