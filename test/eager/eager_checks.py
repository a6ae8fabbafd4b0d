"""What the eager tests share: the three tools behind one signature, and ways to watch a step."""

import collections
import contextlib
import gc
import weakref

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ac_compile


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def with_recompute(function, policy=()):
    def run(*args, **kwargs):
        with ac_compile.recompute(policy):
            return function(*args, **kwargs)

    return run


def with_checkpoint(function, policy=()):
    return lambda *args, **kwargs: ac_compile.checkpoint(function, *args, policy_fn=policy, **kwargs)


def with_module(function, policy=()):
    return ac_compile.checkpoint_module(Call(function), policy)


TOOLS = [with_recompute, with_checkpoint, with_module]


def leaves(device="cpu", count=2):
    return [torch.randn(4, 4, device=device, requires_grad=True) for _ in range(count)]


def generator_state(device):
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()


def backward_once(loss, inputs):
    return torch.autograd.grad(loss, inputs, allow_unused=True)


def observe(function, device, backward):
    torch.manual_seed(0)
    inputs, buffer = leaves(device), torch.rand(4, 4, device=device)
    output = function(*inputs, buffer)
    loss = (output * torch.randn_like(output)).sum()
    return output, backward(loss, inputs), buffer, generator_state(device)


def assert_same_step(function, checkpointed, device="cpu", backward=backward_once):
    """Both take two leaves and a buffer. Output, gradients, buffer and generator agree bit for bit."""
    expected, found = observe(function, device, backward), observe(checkpointed, device, backward)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Watch(TorchDispatchMode):
    """Counts operators by name, and follows which of their results are still allocated."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()
        self.most_alive = collections.Counter()
        self._storages = collections.defaultdict(weakref.WeakSet)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        self.counts[name] += 1
        if isinstance(result, torch.Tensor) and not op.is_view:
            self._storages[name].add(result.untyped_storage())
            self.most_alive[name] = max(self.most_alive[name], self.alive(name))
        return result

    def alive(self, name):
        return len(self._storages[name])


def watch_backward(output, **options):
    with Watch() as watch:
        output.sum().backward(**options)
    return watch


@contextlib.contextmanager
def no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_nothing_installed():
    assert torch._C._len_torch_dispatch_stack() == 0
    assert torch._C._len_torch_function_stack() == 0
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
