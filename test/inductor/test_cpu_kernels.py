"""Inductor's C++: loops that stay vectorised, in few files."""

import re

import pytest
import torch
from helpers import leaf
from torch import nn
from torch._inductor.utils import run_and_get_code

import ac_compile
from ac_compile.inductor import bundles

pytestmark = pytest.mark.slow


def run_and_list_saved(function, x, weight, **options):
    """Checks the results and gradients against eager's."""
    saved, compiled = [], torch.compile(function, backend=ac_compile.backend(), **options)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        found = compiled(x, weight)
    expected = function(x, weight)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(each[0].square().sum(), (x, weight)) for each in (found, expected)]
    torch.testing.assert_close(*gradients)
    return saved


@pytest.mark.assumption
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_mask_is_bytes_and_gives_the_same_gradients(dynamic):
    def step(x, weight):
        return ((x @ weight).t().relu() * 3,)

    saved = run_and_list_saved(step, leaf(131, 8), leaf(8, 67), dynamic=dynamic)
    assert torch.uint8 in saved and torch.bool not in saved


def test_a_mask_that_is_returned_stays_boolean():
    def step(x, weight):
        mask = (product := x @ weight) > 0
        return product * mask, mask

    assert torch.uint8 not in run_and_list_saved(step, leaf(131, 8), leaf(8, 67))


def test_a_norms_scale_is_not_worked_out_again_for_each_pixel():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.GroupNorm(4, 16), nn.Tanh())
    _, sources = run_and_get_code(torch.compile(model, backend=ac_compile.backend()), leaf(2, 3, 16, 16))
    kernels = [kernel for source in sources for kernel in re.findall(r"(?sm)^extern .*?^}", source)]
    over_pixels = [kernel for kernel in kernels if "tanh" in kernel]
    assert over_pixels and not any("sqrt" in kernel for kernel in over_pixels)


@pytest.mark.assumption
def test_between_convolutions_no_image_is_laid_out_channels_first():
    first, second, third = (nn.Conv2d(*widths, 3, padding=1) for widths in [(3, 8), (8, 8), (16, 8)])
    norm = nn.GroupNorm(2, 8)

    def step(x):
        skip = norm(first(x)).tanh()
        return third(torch.cat([second(skip).tanh(), skip], 1)).square().mean()

    compiled = torch.compile(step, backend=ac_compile.backend("1GiB"))
    _, sources = run_and_get_code(lambda: compiled(torch.randn(2, 3, 10, 10)).backward())
    strides = re.findall(r"empty_strided_cpu\(\(2, \d+, \d+, \d+0\), \((.*?)\)", "".join(sources))
    assert strides and not [each for each in strides if each.endswith(", 1")]


@pytest.mark.assumption
def test_kernels_share_files_and_each_gets_its_own_arguments(monkeypatch):
    """With dynamic sizes, so that kernels take integers as well as tensors."""

    def step(x, weight):
        for activation in (torch.tanh, torch.sin, torch.sigmoid, torch.cos):
            x = activation(x @ weight) * x
        return (x.double().softmax(0),)

    monkeypatch.setattr(bundles, "MOST_KERNELS", 3)
    _, sources = run_and_get_code(run_and_list_saved, step, leaf(37, 8), leaf(8, 8), dynamic=True)
    kernels = [len(re.findall(r"(?m)^def cpp_fused", source)) for source in sources]
    assert min(kernels) > 3
    assert [source.count("cpp_pybinding") for source in sources] == [-(-count // 3) for count in kernels]
