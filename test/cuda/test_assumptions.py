"""What is assumed of CUDA and its libraries, tried on stand-ins."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from ac_compile.cost import devices, scratch
from ac_compile.cost.calls import Call, Layout
from ac_compile.cost.hardware import find_hardware
from ac_compile.cost.times import compute_seconds
from ac_compile.inductor._torch import padding, tuning

aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def dense(*shape, dtype=torch.float32):
    return Layout.dense(shape, range(len(shape))[::-1], dtype, CPU)


def product(side, dtype=torch.float32):
    matrix = dense(side, side, dtype=dtype)
    return Call(aten.mm.default, (matrix, matrix), (), (matrix,))


def teraflops(call, card="h100"):
    return call.flops() / compute_seconds(call, find_hardware(card).profile, draws=False) / 1e12


@pytest.mark.assumption
@pytest.mark.parametrize(
    ("card", "full", "tf32", "half", "terabytes"),
    [
        ("a100", 19.5, 156, 312, 2.039),
        ("a100-40gb", 19.5, 156, 312, 1.555),
        ("h100", 67, 989 / 2, 1979 / 2, 3.35),  # Its sheet gives the tensor cores' figures with sparsity.
        ("h200", 67, 989 / 2, 1979 / 2, 4.8),
    ],
)
def test_a_card_is_priced_by_its_data_sheet(card, full, tf32, half, terabytes):
    assert teraflops(product(4096), card) == pytest.approx(0.7 * full)
    assert teraflops(product(4096, torch.bfloat16), card) == pytest.approx(0.7 * half)
    assert find_hardware(card).profile.bandwidth == pytest.approx(0.85e12 * terabytes)
    before = scratch.kernel_settings()
    torch.set_float32_matmul_precision("high")
    try:
        assert teraflops(product(4096), card) == pytest.approx(0.7 * tf32)
        assert scratch.kernel_settings() != before  # They are in the caches' key.
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("sold_as", "major", "gib", "name"),
    [
        ("NVIDIA A100-SXM4-40GB", 8, 39, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 8, 79, "a100"),
        ("NVIDIA H100 80GB HBM3", 9, 79, "h100"),
        ("NVIDIA GeForce RTX 4090", 8, 23, "rtx4090"),
        ("NVIDIA RTX A6000", 8, 47, "a6000"),
        ("Tesla T4", 7, 14, "t4"),
        ("NVIDIA A40", 8, 44, "a100-40gb"),
        ("NVIDIA GH200 144G HBM3e", 9, 139, "h200"),
    ],
)
def test_a_card_that_is_here_gets_its_own_prices_or_the_nearest(sold_as, major, gib, name, monkeypatch):
    card = SimpleNamespace(name=sold_as, major=major, total_memory=gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert devices.profile_of(GPU).name == name


@pytest.mark.parametrize("by_keyword", [False, True])
def test_causal_attention_takes_a_gpu_half_as_long(by_keyword):
    heads, op = dense(1, 8, 4096, 64, dtype=torch.bfloat16), aten._scaled_dot_product_flash_attention.default
    args, kwargs = ((), (("is_causal", True),)) if by_keyword else ((0.0, True), ())
    full, causal = Call(op, (heads,) * 3, (), (heads,)), Call(op, (heads,) * 3 + args, kwargs, (heads,))
    assert teraflops(causal) == pytest.approx(2 * teraflops(full))


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_another_accelerator_is_named_as_unchecked(kind):
    devices._warn_of_unknown.cache_clear()
    with pytest.warns(UserWarning, match=f"not '{kind}'.*may pass its budget"):
        devices.profile_of(torch.device(kind))


def test_a_probe_that_runs_out_of_memory_is_no_answer(monkeypatch):
    def measure(call, device):
        if call.results[0].nbytes > room:
            raise torch.OutOfMemoryError
        return scratch.Probe(call.results[0].nbytes // 8)

    monkeypatch.setattr(scratch, "_measure", measure)
    scratch._probe.cache_clear()
    call, room = product(1024), 0
    with pytest.raises(torch.OutOfMemoryError):
        scratch.probe(call, CPU)
    room = call.results[0].nbytes // 2
    assert scratch.probe(call, CPU).scratch == call.results[0].nbytes // 8
    scratch._probe.cache_clear()


@pytest.mark.parametrize(("benchmark", "expected"), [(False, 900), (True, 100)])
def test_what_cudnn_takes_in_a_threads_first_call_counts(benchmark, expected, monkeypatch):
    """The first call tries a plan that it does not keep, and sets up a workspace that stays."""
    calls = iter([[64, 900, -900, 32, 100, -100], [64, 100, -100]])
    monkeypatch.setattr(scratch, "allocations", lambda run: run() or {"cuda": next(calls)})
    monkeypatch.setattr(torch.random, "fork_rng", lambda _: torch.no_grad())
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    assert scratch._measure(product(4), GPU).scratch == pytest.approx(expected, abs=32)


@pytest.mark.assumption
@pytest.mark.parametrize(
    ("sides", "is_padded"),
    [
        ((4096, 768, 50257), True),
        ((4096, 50257, 768), True),
        ((24 * 197 + 1, 768, 768), False),
        ((4096, 768, 10), False),
    ],
)
def test_only_large_products_with_uneven_rows_are_padded(sides, is_padded):
    left, right = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in (sides[:2], sides[1:])
    )
    assert padding._is_worth_padding(None, left, right, aten.mm) == is_padded


@pytest.mark.assumption
def test_inductor_times_each_config_of_a_kernel_through_bench():
    usual = tuning.CachingAutotuner
    assert "self.bench(launcher, *args, **kwargs)" in inspect.getsource(usual.benchmark_all_configs)
    assert "self.reset_to_zero_args(*args, **kwargs)" in inspect.getsource(usual.bench)
    assert {"mutated_arg_names", "custom_kernel", "inductor_meta"} < {*inspect.signature(usual).parameters}
