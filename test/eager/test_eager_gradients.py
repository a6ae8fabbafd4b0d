"""Programs on which recomputation tends to go wrong, each bit for bit against plain eager."""

import copy
import itertools
import weakref

import numpy as np
import pytest
import torch
from eager_checks import TOOLS, assert_same_step, backward_once, leaves, with_checkpoint, with_recompute
from torch import nn
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import ac_compile

pytestmark = pytest.mark.assumption
PROGRAMS = []
EFFECTS = []


def program(function):
    PROGRAMS.append(function)
    return function


@torch.library.custom_op("eager_test::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


@torch.library.custom_op("eager_test::triple_", mutates_args=("x",))
def triple_(x: torch.Tensor) -> None:
    x.mul_(3)


@torch.library.custom_op("eager_test::announce", mutates_args=())
def announce(x: torch.Tensor) -> torch.Tensor:
    EFFECTS.append("announced")
    return x + 1


announce.register_effect(torch.library.EffectType.ORDERED)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] * ctx.saved_tensors[0]


@program
def views_and_writes(x, w, buffer):
    h = x @ w
    before = (h + 1).sin()
    h[1:, ::2].mul_(2)
    h.t()[0].add_(before[2])
    return h.unsqueeze_(0).relu_().flatten()[3:].cos() * before.sum()


@program
def several_outputs(x, w, buffer):
    values, order = F.layer_norm(x @ w, (4,)).sort(1)
    spread, mean = torch.var_mean(values, 0)
    left, right = (values * spread + mean).chunk(2, 1)
    return (left * right).gather(0, order[:, :2]).tanh()


@program
def buffer_read_and_updated(x, w, buffer):
    h = (x * (buffer + 1)).sin()
    buffer[1:].mul_(0.5).add_(h.detach()[1:])
    h = (h * (buffer + 1)) @ w
    buffer.neg_()
    return h.tanh()


@program
def written_through_out_and_foreach(x, w, buffer):
    low, where = buffer.new_empty(0), buffer.new_empty(0, dtype=torch.long)
    torch.min(buffer * 2, 0, out=(low, where))
    a, b = buffer.exp(), buffer.cos()
    torch._foreach_mul_([a, b, buffer], 3)
    return (x * a * low).sin() @ (w * b)[where]


@program
def written_operand_aliases_another(x, w, buffer):
    a, b = buffer.exp(), buffer.cos()
    torch._foreach_add_([a, b], [b.t(), a])  # With equal strides CUDA adds both at once, and races.
    a[0].copy_(a[1])
    return (x * a).sin() * (w * b)


@program
def filled_piece_by_piece(x, w, buffer):
    rows = torch.empty_like(x)
    for row in range(4):
        rows[row] = (x[row] @ w).tanh()
    return rows.sin()


@program
def storage_swapped_and_resized(x, w, buffer):
    a, b = buffer.exp(), buffer.new_zeros(2)
    a.set_(buffer.sin())
    b.resize_(4, 4).copy_(a + 1)
    return (x * a).sin() * (w * b)


@program
def draws(x, w, buffer):
    torch.rand(3, device=x.device)
    h = F.dropout(x @ w, 0.5) * torch.randn_like(x)
    return h.sin() * torch.rand(4, device=x.device) * noise(buffer)


@program
def private_generator(x, w, buffer):
    generator = torch.Generator(x.device).manual_seed(5)
    first = torch.rand(4, generator=generator, device=x.device)
    return ((x * first).sin() * torch.poisson(buffer * 9, generator)) @ w


@program
def noise_saved_before_it_is_drawn(x, w, buffer):
    return F.rrelu(F.rrelu(x @ w, training=True).sin(), training=True, inplace=True).cos()


@program
def attention_dropout(x, w, buffer):
    heads = (x @ w)[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.4).sin()


@program
def running_statistics(x, w, buffer):
    mean, variance = buffer[0], buffer[1]
    frozen = F.batch_norm(x.detach(), mean, variance, training=False)
    h = F.batch_norm(x @ w, mean, variance, training=True) * frozen
    return F.instance_norm(h[None], buffer[2].clone(), buffer[3].clone()).tanh() * (mean + 1)


@program
def mutating_custom_op(x, w, buffer):
    scale = buffer + 1
    h = x * (scale + buffer)
    triple_(scale)
    triple_(buffer)
    return (h * scale).sin() @ w


@program
def autocast(x, w, buffer):
    with torch.autocast(x.device.type, torch.bfloat16):
        h = (x @ w).tanh() @ w
    return (h.float() @ w).sin()


@program
def no_grad_island(x, w, buffer):
    with torch.no_grad():
        scale = (x @ w).abs().amax(0)
    return Cube.apply(x @ w / scale).sin()


@program
def conjugate_and_reinterpreted_views(x, w, buffer):
    z = torch.complex(x, w).exp()
    h = z.conj() @ z
    return torch.view_as_real(h).sin().sum(-1) * h.conj().imag * (buffer + 1).view(torch.int32).remainder(3)


@program
def data_dependent_shapes(x, w, buffer):
    h = x @ w
    return h[h > 0].sin() * h.detach().max().item()


@program
def sparse_operand(x, w, buffer):
    return torch.sparse.mm(buffer.round().to_sparse(), x.sin()).cos() @ w


@program
def default_dtype(x, w, buffer):
    torch.set_default_dtype(torch.float64)
    try:
        return (x * (torch.arange(4, device=x.device) / 3)).sin() * w
    finally:
        torch.set_default_dtype(torch.float32)


@program
def constant_made_in_inference_mode(x, w, buffer):
    with torch.inference_mode():
        constant = buffer.exp()
    h = (x + constant).sin()
    with torch.inference_mode():
        constant.zero_()
    return h @ w


@program
def torch_checkpoint_inside(x, w, buffer):
    return torch_checkpoint(lambda h: (h @ w).tanh(), x.exp(), use_reentrant=False).sin()


def keep_every(period):
    counter = itertools.count()
    return lambda op, *args, **kwargs: next(counter) % period == 0


def backward_twice(loss, inputs):
    return torch.autograd.grad(loss, inputs, retain_graph=True), backward_once(loss, inputs)


def one_input_at_a_time(loss, inputs):
    loss.backward(inputs=inputs[1:], retain_graph=True)
    loss.backward(inputs=inputs[:1])
    return [leaf.grad for leaf in inputs]


def second_order(loss, inputs):
    grads = torch.autograd.grad(loss, inputs, create_graph=True)
    return backward_once(loss + sum(grad.square().sum() for grad in grads), inputs)


@pytest.mark.parametrize("function", PROGRAMS)
@pytest.mark.parametrize("tool", TOOLS)
def test_step_is_unchanged(tool, function, device):
    for policy in ([], ["mm"], keep_every(2), keep_every(3)):
        assert_same_step(function, tool(function, policy), device)


@pytest.mark.parametrize("function", PROGRAMS)
@pytest.mark.parametrize("backward", [backward_twice, one_input_at_a_time])
def test_retained_graph(backward, function, device):
    assert_same_step(function, with_recompute(function), device, backward)


@pytest.mark.parametrize("function", [views_and_writes, several_outputs, draws, autocast, no_grad_island])
@pytest.mark.parametrize("tool", TOOLS)
def test_double_backward(tool, function, device):
    assert_same_step(function, tool(function), device, second_order)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(TOOLS, repeat=2)))
def test_nesting(outer, inner, device):
    def nest(wrap):
        def function(x, w, buffer):
            h = wrap(draws)(x.exp(), w, buffer)
            h = wrap(torch.relu_)(wrap(wrap(buffer_read_and_updated))(h, w, buffer) + h)
            return wrap(views_and_writes)(h, w, buffer).sin()

        return function

    for backward in (backward_once, backward_twice):
        assert_same_step(nest(lambda f: f), outer(nest(inner), ["mm"]), device, backward)
        assert_same_step(nest(lambda f: f), outer(nest(lambda f: inner(f, ["mm"]))), device, backward)


def test_inside_torch_checkpoint(device):
    def outer(*args):
        return torch_checkpoint(with_checkpoint(draws), *args, use_reentrant=False)

    assert_same_step(draws, outer, device)


def test_backward_under_autocast_replays_in_the_forward_precision(device):
    def backward(loss, inputs):
        with torch.autocast(device, torch.bfloat16):
            return backward_once(loss, inputs)

    assert_same_step(several_outputs, with_recompute(several_outputs), device, backward)


def test_gradient_penalty_inside_the_region(device):
    def function(x, w, buffer):
        h = (x @ w).tanh()
        (slope,) = torch.autograd.grad(h.sin().sum(), x, create_graph=True)
        return (slope * h).cos()

    assert_same_step(function, with_recompute(function), device)


def test_random_results_are_kept_when_the_state_is_not(device):
    def checkpointed(*args):
        return ac_compile.checkpoint(draws, *args, policy_fn=[], preserve_rng_state=False)

    assert_same_step(draws, checkpointed, device)


@pytest.mark.parametrize("tool", TOOLS)
def test_keywords_and_containers(tool):
    def function(pair, *, named, debug):
        return {"sum": [(pair[0] @ named["w"][0]).sin() * debug]}

    def call(function):
        return lambda x, w, buffer: function((x, None), named={"w": [w]}, debug=2)["sum"][0]

    assert_same_step(call(function), call(tool(function)))


def test_python_and_effects_run_once():
    def function(x):
        EFFECTS.append("python")
        return (x * announce(x.detach())).sin()

    EFFECTS.clear()
    ac_compile.checkpoint(function, leaves()[0], policy_fn=[]).sum().backward()
    assert EFFECTS == ["python", "announced"]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_kernels(layer, device):
    network = layer(4, 4, num_layers=2, device=device)

    def function(x, w, buffer):
        return network((x @ w)[None])[0].sin()

    assert_same_step(function, with_recompute(function), device)


def test_two_forwards_update_batch_norm_twice(device):
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).to(device)
    checkpointed = ac_compile.checkpoint_module(copy.deepcopy(plain))
    x, y = leaves(device)
    for model in (plain, checkpointed):
        (model(x) * model(y)).sum().backward()
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(checkpointed[0].weight.grad, plain[0].weight.grad)


def test_wrapper_subclass():
    def function(x, w, buffer):
        pair = TwoTensor(x.detach(), w.detach()).requires_grad_()
        h = F.dropout(pair.sin(), 0.5).mul_(2).exp()
        return h, pair

    def gradient(function):
        torch.manual_seed(0)
        h, pair = function(*leaves(), None)
        h.sum().backward()
        return pair.grad.a, pair.grad.b

    torch.testing.assert_close(gradient(with_recompute(function)), gradient(function), rtol=0, atol=0)


def test_higher_order_operator():
    def function(x, w, buffer):
        return torch.cond(x.sum() > 0, lambda h: (h * w).sin(), lambda h: h * w, (x.exp(),)).cos()

    assert_same_step(function, with_recompute(function))


def write_unseen(tensor, values):
    """Stands for an extension's kernel: no operator, and no call that a function mode would notice."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor.data.copy_(values)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, launch):
        result = launch(x)
        if result is x:
            ctx.mark_dirty(x)
        return result

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad, None


def into(allocate):
    def launch(x):
        result = allocate(x)
        write_unseen(result, 2 * x)
        return result

    return launch


def through_numpy(x):
    array = x.detach().numpy()
    np.multiply(array, 2, out=array)
    return x.view_as(x)


def through_pointer(x):
    x.data_ptr()
    write_unseen(x, 2 * x)
    return x.view_as(x)


@pytest.mark.parametrize(
    "launch",
    [into(torch.empty_like), into(torch.zeros_like), into(lambda x: x), through_numpy, through_pointer],
)
def test_kernels_that_bypass_the_dispatcher(launch):
    def function(x, w, buffer):
        return Kernel.apply(x @ w, launch).sin()

    assert_same_step(function, with_recompute(function))


def test_uninitialized_buffer_filled_outside_a_function():
    def function(x, w, buffer):
        return (x @ w * into(torch.empty_like)(buffer)).sin()

    assert_same_step(function, with_recompute(function))


def by_columns(buffer, y):
    buffer[:, :1], buffer[:, 1:] = y[:, :1].exp(), y[:, 1:]


def by_rows(buffer, y):
    for row in range(4):
        buffer[row] = y[3 - row]


def by_index(buffer, y):
    buffer.index_copy_(0, torch.tensor([2, 0, 3, 1]), y)


def partly_unseen(buffer, y):
    buffer[:2] = y[:2]
    write_unseen(buffer[2:], y[2:].detach())


@pytest.mark.parametrize("fill", [by_columns, by_rows, by_index, partly_unseen])
def test_a_new_buffer_is_made_again_if_operators_fill_all_of_it(fill):
    def function(x, w, _):
        buffer = torch.empty(4, 4)
        fill(buffer, x @ w)
        storages.append(weakref.ref(buffer.untyped_storage()))
        return buffer.sin()

    storages = []
    assert_same_step(function, with_recompute(function))
    result = with_recompute(function)(*leaves(), None)
    assert (storages[-1]() is not None) == (fill is partly_unseen) and result.requires_grad


def test_backward_that_overwrites_its_saved_tensor():
    class Thrifty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(scale)
            return x * scale

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].mul_(grad), None

    def function(x, w, buffer):
        scale = buffer.exp()
        return Thrifty.apply(x * (scale + 1), scale) + w

    assert_same_step(function, with_recompute(function))


@pytest.mark.slow
def test_inductor_code_inside_a_region(device):
    # Inductor applies the sine in place, to the convolution's result.
    compiled = torch.compile(lambda h, w: F.conv1d(h[None], w[..., None])[0].sin())

    def function(x, w, buffer):
        with torch.no_grad():
            scale = compiled(buffer, buffer)
        return (x.exp() @ w * scale).cos()

    assert_same_step(function, with_recompute(function), device)
