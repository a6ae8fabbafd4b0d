"""Random training programs, and everything that a user could notice of one step."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

N = 32

# Each takes two earlier values and the module, and returns a new value. All values are N x N.
OPS = {
    "matmul": lambda a, b, m: a @ b / N,
    "linear": lambda a, b, m: F.linear(a, m.weight, m.bias),
    "add": lambda a, b, m: a + b,
    "mul": lambda a, b, m: a * b.tanh(),
    "sin": lambda a, b, m: a.sin(),
    "sigmoid": lambda a, b, m: a.sigmoid(),
    "relu": lambda a, b, m: a.relu(),
    "where": lambda a, b, m: torch.where(a > 0, a, b),
    "cast": lambda a, b, m: (a.double() * b).tanh().float(),
    "row_mean": lambda a, b, m: a - b.mean(1, keepdim=True),
    "column_sum": lambda a, b, m: a * b.sum(0).cos(),
    "softmax": lambda a, b, m: a.softmax(0),
    "cumsum": lambda a, b, m: a.cumsum(1) / N,
    "transpose": lambda a, b, m: a.t(),
    "reshape": lambda a, b, m: a.reshape(4, -1, N).transpose(0, 1).reshape(N, N),
    "expand": lambda a, b, m: a[3].expand(N, N) + b,
    "chunk": lambda a, b, m: torch.cat(a.chunk(2)[::-1]),
    "layer_norm": lambda a, b, m: F.layer_norm(a, (N,), m.bias + 1),
    "sort": lambda a, b, m: b.gather(1, a.sort(dim=1, stable=True).indices),
    "max": lambda a, b, m: a * b.max(1).values.sin(),
    "var_mean": lambda a, b, m: a * sum(torch.var_mean(b, 1, keepdim=True)).sin(),
    "dropout": lambda a, b, m: torch.native_dropout(a, 0.3, True)[0],
    "rand_like": lambda a, b, m: a * torch.rand_like(b.contiguous()),
    "randn": lambda a, b, m: (a + torch.randn(N, N, device=a.device)).tanh(),
    "unused_draw": lambda a, b, m: (torch.rand(3, device=a.device), a.cos())[1],
    "write_own": lambda a, b, m: (a + 1).mul_(0.5).relu_(),
    "read_buffer": lambda a, b, m: (a * (m.state + 1)).tanh(),
    "read_buffer_view": lambda a, b, m: (a + m.state.t()).sin(),
    "write_buffer": lambda a, b, m: (m.state.mul_(0.5).add_(b.detach().sin()), a + m.state)[1],
    "write_buffer_row": lambda a, b, m: (m.state[2].copy_(b.detach()[0].cos()), a.sin())[1],
    "batch_norm": lambda a, b, m: m.norm(a.contiguous()),
}
# These also take the input that needs no gradient.
INPUT_OPS = {
    "read_input": lambda a, extra: (a * extra.exp()).sin(),
    "write_input": lambda a, extra: (extra.mul_(0.9), (a + extra).cos())[1],
}


@dataclass(frozen=True)
class Statement:
    op: str
    a: int
    b: int
    """How many values back each operand is."""


def _statements(depth):
    back = st.sampled_from([0, 0, 0, 1, 2, 4])
    plain = st.builds(Statement, st.sampled_from([*OPS, *INPUT_OPS]), back, back)
    each = st.integers(0, 3).flatmap(lambda roll: _statements(depth - 1) if depth and roll == 3 else plain)
    return st.lists(each, min_size=depth + 1, max_size=3 + depth).map(tuple)


programs = _statements(2)
"""Tuples of statements. A tuple inside is a checkpointed region."""


def torch_region(function, *values):
    return checkpoint(function, *values, use_reentrant=False)


def no_region(function, *values):
    return function(*values)


class Program(torch.nn.Module):
    def __init__(self, statements, region=no_region):
        super().__init__()
        self.statements, self.region = _as_tuples(statements), region
        self.weight = torch.nn.Parameter(torch.randn(N, N) / N**0.5)
        self.bias = torch.nn.Parameter(torch.randn(N))
        self.norm = torch.nn.BatchNorm1d(N)
        self.register_buffer("state", torch.rand(N, N))

    def forward(self, x, extra):
        x.mul_(0.75)
        values = self.run(self.statements, extra, x.sin(), x @ self.weight)
        return (values[-1] * values[-2]).mean() + values[0].mean()

    def run(self, statements, extra, *values):
        for statement in statements:
            if statement[0] == "region":
                values += (
                    self.region(lambda *v, body=statement[1]: self.run(body, *v)[-1], extra, *values[-2:]),
                )
            else:
                a, b = (values[-1 - back % len(values)] for back in statement[1:])
                op = statement[0]
                values += (INPUT_OPS[op](a, extra) if op in INPUT_OPS else OPS[op](a, b, self),)
        return values


def _as_tuples(statements):
    return tuple(("region", _as_tuples(s)) if isinstance(s, tuple) else (s.op, s.a, s.b) for s in statements)


def build(statements, region=no_region, device="cpu"):
    torch.manual_seed(0)
    module = Program(statements, region).to(device)
    return module, torch.randn(N, N, device=device, requires_grad=True), torch.rand(N, N, device=device)


def observe(statements, region=no_region, transform=lambda module: module, device="cpu"):
    """Two steps of `transform(module)`. Returns the tensors by label, and a function that makes a third."""
    module, leaf, extra = build(statements, region, device)
    run, seen = transform(module), {}
    generator = torch if device == "cpu" else torch.cuda
    for step in (1, 2):
        torch.manual_seed(step)
        x = leaf.clone()
        loss = run(x, extra)
        after_forward = generator.get_rng_state()
        torch.rand(2, device=device)  # The backward must not rewind the generator to the forward's end.
        loss.backward()
        tensors = {"loss": loss, "x": x, "extra": extra, **dict(module.named_buffers())}
        tensors |= {"rng after forward": after_forward, "rng": generator.get_rng_state()}
        for name, tensor in [("x", leaf), *module.named_parameters()]:
            tensors[f"{name}.grad"] = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            tensor.grad = None
        seen |= {f"step {step} {name}": tensor.detach().clone() for name, tensor in tensors.items()}
    x = leaf.clone()
    return seen, lambda: torch.autograd.grad(run(x, extra), [leaf, *module.parameters()], allow_unused=True)


def differences(found, expected):
    """The labels of the tensors that are not bitwise equal."""
    return [label for label, tensor in expected.items() if not torch.equal(found[label], tensor)]
