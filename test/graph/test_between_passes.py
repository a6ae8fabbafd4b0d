"""What the caller writes between a graph's passes does not reach its repeats."""

import copy
import ctypes

import pytest
import torch
from helpers import COMPILERS, Blocks
from torch.autograd.graph import saved_tensors_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks

import ac_compile
from ac_compile.eager._torch.tensors import address_of
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")


def halve_data(model, x):
    for tensor in (*model.parameters(), x):
        tensor.data.mul_(0.5)


def move_biases(model, x):
    """Eager does not save them, so it allows even a write that it sees."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.mul_(-2)


def replace_biases(model, x):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data = parameter.data + 1


def gradients(model, run, change):
    weights = copy.deepcopy(model.state_dict())
    x = torch.linspace(-1, 1, 512 * 16, device=next(model.parameters()).device).view(512, 16).requires_grad_()
    loss = run(x)
    change(model, x)
    found = torch.autograd.grad(loss, [x, *model.parameters()])
    model.load_state_dict(weights)
    return found


def lowest(model, **options):
    return torch.compile(model, backend=ac_compile.backend("min", **{"compiler": "aot_eager"} | options))


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_gradients_are_eagers(compiler):
    model = Blocks(depth=2)
    compiled = lowest(model, compiler=compiler, tiling=False)
    for change in (halve_data, move_biases, replace_biases):
        with ac_compile.record_plans() as plans:
            torch.testing.assert_close(gradients(model, compiled, change), gradients(model, model, change))
        assert any("mm" in tensor.op for tensor in plans[0].recomputed)


class Unannounced(torch.optim.SGD):
    """It writes through a read-only pointer, as CUDA's fused kernels do."""

    def step(self):
        for bias in self.param_groups[0]["params"]:
            ctypes.memset(address_of(bias.untyped_storage()), 0, bias.nbytes)


@pytest.mark.assumption
def test_an_optimizer_that_steps_between_the_passes_is_noticed_and_leaves_no_hook(device):
    def step(model, x):
        biases = [parameter for parameter in model.parameters() if parameter.dim() == 1]
        for bias in biases:
            bias.grad = torch.ones_like(bias)
        (torch.optim.SGD(biases, 1.0, fused=True) if device == "cuda" else Unannounced(biases)).step()

    model, hooks = Blocks(depth=2).to(device), len(_global_optimizer_pre_hooks)
    found = gradients(model, lowest(model, tiling=False), step)
    torch.testing.assert_close(found, gradients(model, model, step))
    assert len(_global_optimizer_pre_hooks) == hooks


def test_tiles_read_the_old_biases_too():
    class Unreduced(Blocks):
        """With no loss in the graph, the backward has tiles of its own."""

        def forward(self, x):
            return self.head(self.blocks[0](x)).logsumexp(1)

    model = Unreduced(depth=1)
    model.head = torch.nn.Linear(16, 2048)
    compiled = lowest(model)
    with ac_compile.record_plans() as plans:
        found = gradients(model, lambda x: compiled(x).square().mean(), move_biases)
    assert plans[0].tiled
    torch.testing.assert_close(found, gradients(model, lambda x: model(x).square().mean(), move_biases))


def test_a_write_that_eager_refuses_is_refused():
    model = Blocks(depth=2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(model, lowest(model, tiling=False), lambda *_: model.blocks[1][0].weight.detach().add_(1))


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", COMPILERS)
def test_nothing_is_copied_if_nothing_is_written_between(compiler):
    """Not by a second forward's kernels, nor by the optimizer afterwards."""
    model, x = Blocks(depth=2), torch.randn(512, 16, requires_grad=True)
    compiled = lowest(model, compiler=compiler, tiling=False)
    addresses = [tensor.data_ptr() for tensor in (x, *model.parameters())]
    losses = [compiled(x), compiled(x)]
    for loss in losses:
        loss.backward()
    assert measure_peak(torch.optim.SGD(model.parameters(), foreach=False).step) < 64
    assert addresses == [tensor.data_ptr() for tensor in (x, *model.parameters())]


def test_the_users_hooks_move_each_activation_once():
    def pack(tensor):
        moves.append(tensor.untyped_storage()._cdata)
        return tensor.detach().clone()

    def run(x):
        hidden = x.sin()
        with saved_tensors_hooks(pack, lambda tensor: moves.pop() and tensor):
            loss = compiled(hidden)
        assert moves.count(hidden.untyped_storage()._cdata) == 1
        return loss

    model, moves = Blocks(depth=2), []
    compiled = lowest(model, tiling=False)
    found = gradients(model, run, move_biases)
    assert not moves
    torch.testing.assert_close(found, gradients(model, lambda x: model(x.sin()), move_biases))
