import weakref

import pytest
import torch
from eager_checks import Watch, assert_nothing_installed, leaves, no_cycle_collector, watch_backward
from torch.testing._internal.two_tensor import TwoTensor

from ac_compile import allow_mutation_on_saved_tensors, recompute

pytestmark = pytest.mark.assumption


@torch.library.custom_op("eager_test::clear_both_", mutates_args=("a", "b"))
def clear_both_(a: torch.Tensor, b: torch.Tensor) -> None:
    a.zero_()
    b.zero_()


def optimizer_step(**options):
    def step(base):
        base.grad = torch.ones_like(base)
        torch.optim.Adam([base], lr=1, **options).step()

    return step


MUTATIONS = {
    "method": lambda base: base.mul_(2).add_(1),
    "another view": lambda base: base[300:].view(2, -1).t().zero_(),
    "item": lambda base: base.__setitem__(402, 7),
    "out": lambda base: torch.ones(4, out=base[400:404]),
    "second out": lambda base: torch.aminmax(
        base.new_ones(2, 4), dim=0, out=(base.new_empty(4), base[400:404])
    ),
    "foreach": lambda base: torch._foreach_add_([base.new_ones(1), base], 1),
    "custom op": lambda base: clear_both_(base[:402], base[402:]),
    "Adam": optimizer_step(foreach=False),
    "foreach Adam": optimizer_step(foreach=True),
    "fused Adam": optimizer_step(fused=True),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_backward_sees_the_old_value(name, device):
    base, x = torch.rand(500, device=device), torch.ones(4, device=device, requires_grad=True)
    before = base.clone()
    with allow_mutation_on_saved_tensors():
        y = x * base[400:404] + x * base[398:406:2]
        with torch.device(device):
            MUTATIONS[name](base)
        y.sum().backward()
    assert not torch.equal(base[400:404], before[400:404])
    assert torch.equal(x.grad, before[400:404] + before[398:406:2])


def test_a_tensor_is_cloned_once_when_first_mutated_and_only_where_it_was_saved():
    base = torch.rand(100_000)
    with allow_mutation_on_saved_tensors():
        y = leaves()[0] * base[50_000:50_004]

        def storage():
            return y.grad_fn._saved_other.untyped_storage()

        assert storage() is base.untyped_storage()
        base.add_(1)
        copy = storage()
        base.add_(1)
        assert storage() is copy is not base.untyped_storage()
        assert copy.nbytes() < 1024


def test_each_save_keeps_its_own_version_through_double_backward():
    def gradients(sine):
        torch.manual_seed(0)
        x = leaves()[0]
        y = sine(sine(x.exp().clone()))
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.sum(), x)

    def sine_then_spoil(h):
        result = h.sin()
        h.detach().zero_()
        return result

    expected = gradients(torch.sin)
    with allow_mutation_on_saved_tensors():
        torch.testing.assert_close(gradients(sine_then_spoil), expected, rtol=0, atol=0)


def test_wrapper_subclass():
    x, scale = (TwoTensor(torch.full((3,), 2.0), torch.full((3,), 3.0)) for _ in range(2))
    with allow_mutation_on_saved_tensors():
        y = x.requires_grad_() * scale
        scale.zero_()
        y.sum().backward()
    assert (x.grad.a.tolist(), x.grad.b.tolist()) == ([2] * 3, [3] * 3)


def test_it_protects_the_inputs_of_a_region():
    x, bias = leaves()[0], torch.rand(4)
    expected = (x + bias).cos()
    with allow_mutation_on_saved_tensors():
        with recompute():
            y = (x + bias).sin()
        bias.zero_()
        y.sum().backward()
    assert torch.equal(x.grad, expected)


def test_a_region_around_it_still_recomputes():
    with recompute(), allow_mutation_on_saved_tensors():
        assert watch_backward(leaves()[0].exp()).counts["exp"] == 1


def test_originals_are_freed_without_the_cycle_collector():
    with no_cycle_collector(), Watch() as watch, allow_mutation_on_saved_tensors():
        y = leaves()[0].exp().sin()
        assert watch.alive("exp") == 1
        del y
        assert watch.alive("exp") == 0


def test_nesting_is_an_error():
    with allow_mutation_on_saved_tensors(), pytest.raises(RuntimeError, match="cannot be nested"):
        allow_mutation_on_saved_tensors().__enter__()
    assert_nothing_installed()


def test_a_backward_after_the_block_is_an_error_even_in_another():
    with allow_mutation_on_saved_tensors():
        y = leaves()[0].sin().sum()
    with pytest.raises(RuntimeError, match="block, which has ended"):
        y.backward()
    with allow_mutation_on_saved_tensors(), pytest.raises(RuntimeError, match="block, which has ended"):
        y.backward()


def test_nothing_stays_installed_after_an_interrupt():
    with pytest.raises(KeyboardInterrupt), allow_mutation_on_saved_tensors():
        raise KeyboardInterrupt
    assert_nothing_installed()


def test_no_copy_outlives_the_block():
    scale = torch.rand(4, 4)
    with no_cycle_collector():
        with allow_mutation_on_saved_tensors():
            y = leaves()[0] * scale
            scale.zero_()
            copy = weakref.ref(y.grad_fn._saved_other.untyped_storage())
            assert copy() is not None
        assert copy() is None
