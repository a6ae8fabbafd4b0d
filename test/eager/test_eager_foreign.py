"""Memory that is read or written past the dispatcher."""

import numpy as np
import pytest
import torch
from eager_checks import TOOLS, assert_same_step, leaves, watch_backward, with_recompute
from torch.utils.dlpack import to_dlpack

import ac_compile

pytestmark = pytest.mark.assumption


def refilled(share):
    """`share` gives an array, and a function that reads it as a tensor."""

    def function(x, w, buffer):
        array, read = share()
        total = 0
        for _ in range(3):
            array += 1
            total = total + (x @ w + read()).sin() + (read().float().exp() / 9 + w).cos()
        return total

    return function


def from_array(convert, shape=(4,)):
    def share():
        array = np.zeros(shape, np.float32)
        return array, lambda: convert(array)

    return share


def from_tensor(export):
    def share():
        tensor = torch.ones(4) * 0
        return export(tensor), lambda: tensor

    return share


SHARES = {
    "tensor": from_array(torch.tensor),
    "from_numpy": from_array(torch.from_numpy),
    "a row of a large array": from_array(lambda array: torch.as_tensor(array)[torch.tensor([3])], (1000, 4)),
    "frombuffer": from_array(lambda array: torch.frombuffer(array, dtype=torch.float32)),
    "from_dlpack": from_array(torch.from_dlpack),
    "numpy": from_tensor(torch.Tensor.numpy),
    "asarray": from_tensor(np.asarray),
    "__dlpack__": from_tensor(torch.from_dlpack),
    "NumPy's from_dlpack": from_tensor(np.from_dlpack),
    "to_dlpack": from_tensor(lambda tensor: torch.from_dlpack(to_dlpack(tensor))),
}


@pytest.mark.parametrize("name", SHARES)
def test_shared_memory_is_refilled_in_the_region(name):
    function = refilled(SHARES[name])
    if name == "NumPy's from_dlpack" and not SHARES[name]()[0].flags.writeable:
        pytest.skip("this NumPy imports read-only")
    assert_same_step(function, with_recompute(function))


@pytest.mark.parametrize("tool", TOOLS)
def test_an_input_that_numpy_shares_is_refilled_before_the_backward(tool):
    x, bias = leaves()[0], torch.rand(4)
    array, expected = bias.numpy(), (x + bias).cos()
    y = tool(lambda: (x + bias).sin())()
    array[:] = 0
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)


WRITES = {
    "apply_": lambda t: t.apply_(lambda value: value * value),
    "map_": lambda t: t.map_(t.cos(), lambda a, b: a * b),
    "map2_": lambda t: t.map2_(t.cos(), t.sin(), lambda a, b, c: a * b + c),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_in_a_python_loop(name):
    def function(x, w, buffer):
        before = (x + buffer).sin()
        return before + (x * WRITES[name](w.detach() * 2)).sin() + (w + WRITES[name](buffer)).sin()

    assert_same_step(function, with_recompute(function))


def test_allow_mutation_sees_such_writes():
    x, scale = leaves()[0], torch.rand(4, 4)
    expected = scale.clone()
    with ac_compile.allow_mutation_on_saved_tensors():
        y = x * scale
        WRITES["apply_"](scale)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)


def test_weights_mapped_from_a_file_are_not_copied_and_their_products_are_recomputed():
    weight = torch.nn.Parameter(torch.from_numpy(np.ones((64, 4), np.float32)))
    with ac_compile.recompute():
        y = torch.nn.functional.linear(leaves()[0], weight).sin()
    assert watch_backward(y).counts["mm"] == 3
