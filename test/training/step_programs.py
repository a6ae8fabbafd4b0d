"""Random steps for `compile`: graphs around untraced code, called repeatedly, and disturbed midway."""

import copy
import warnings
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from programs import INPUT_OPS, OPS, N, Program, Statement
from properties import brief_search
from torch import nn
from torch.utils.checkpoint import checkpoint

import ac_compile
from ac_compile.testing import measure_peak

LEFT_BY_TRACING = 256
"""Bytes. On a CPU, a traced graph holds each of its Python numbers as a real tensor."""


class Squared(torch.autograd.Function):
    """Its backward takes several times what its forward does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return (grad * ctx.saved_tensors[0]).repeat(16, 1, 1).sum(0) / 8


WAYS = {
    "traced": lambda m, *values: m.middle(*values),
    "graph break": lambda m, *values: m.after_a_break(*values),
    "disabled method": lambda m, *values: m.hidden(*values),
    "disabled function": lambda m, *values: uncompiled(m.middle, *values),
    "region": lambda m, *values: checkpoint(m.after_a_break, *values, use_reentrant=False),
    "recurrent": lambda m, extra, a, b: m.rnn((a + b).reshape(4, N // 4, N))[0].flatten(0, 1),
    "custom Function": lambda m, *values: uncompiled(Squared.apply, m.middle(*values).tanh()),
    "inner gradient": lambda m, *values: with_slope(m.middle, *values),
    "inner gradient over a break": lambda m, *values: with_slope(m.after_a_break, *values),
}


def with_slope(function, extra, a, b):
    b = b.sin()  # Across a break, one graph both makes and uses it.
    y = function(extra, a * b, b) * b.cos()
    return y + torch.autograd.grad(y.sin().mean(0).sum(), b, create_graph=True)[0]


@torch.compiler.disable
def uncompiled(function, *args):
    return function(*args)


def step_fused(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), 0.1, fused=True).step()
    model.zero_grad()


# Eager accepts each of these between the passes.
DISTURBANCES = {
    "nothing": lambda model, extra: None,
    "parameters' data": lambda model, extra: [each.data.mul_(0.5) for each in model.parameters()],
    "a fused optimizer": lambda model, extra: step_fused(model),
    "a buffer and an input": lambda model, extra: (model.state.add_(1), extra.data.mul_(0.5)),
    "the mode": lambda model, extra: model.eval(),
    "an attribute": lambda model, extra: setattr(model, "state", model.state + 1),
}


@dataclass(frozen=True)
class Case:
    parts: tuple
    """The statements before the untraced code, in it, and after it."""
    way: str
    calls: int = 1
    disturbance: str = "nothing"
    room: float = 1.0
    """The budget, over the floor that an error advises."""


_back = st.sampled_from([0, 0, 1, 2])
_part = st.lists(
    st.builds(Statement, st.sampled_from([*OPS, *INPUT_OPS]), _back, _back), min_size=1, max_size=4
)


def cases(way):
    return st.builds(
        Case,
        st.tuples(*[_part.map(tuple)] * 3),
        st.just(way),
        st.sampled_from([1, 1, 2, 3]),
        st.sampled_from(list(DISTURBANCES)),
        st.sampled_from([1.0, 1.0, 1.2, 1.6, 1000.0]),
    )


class Step(Program):
    def __init__(self, case):
        super().__init__(())
        self.parts = tuple(tuple((s.op, s.a, s.b) for s in part) for part in case.parts)
        self.way, self.rnn = WAYS[case.way], nn.GRU(N, N, 2, dropout=0.2)

    def forward(self, x, extra):
        *_, a, b = self.run(self.parts[0], extra, x.sin(), x @ self.weight)
        *_, c, d = self.run(self.parts[2], extra, b, self.way(self, extra, a, b))
        return (c * d).mean() + a.mean()

    def middle(self, extra, *values):
        return self.run(self.parts[1], extra, *values)[-1]

    def after_a_break(self, *values):
        torch._dynamo.graph_break()
        return self.middle(*values)

    @torch.compiler.disable
    def hidden(self, *values):
        return self.middle(*values)


def train(case, model, x, extra, disturbance, steps=3):
    """Each step's peak, whether it warned of the budget, and all that a user could notice of it."""
    peaks, warned, seen = [], [], []
    extra = extra.clone()

    def step():
        loss = sum(model(x, extra) for _ in range(case.calls))
        DISTURBANCES[disturbance](model, extra)
        loss.backward()

    for number in range(steps):
        torch.manual_seed(number)
        model.train().zero_grad()
        x.grad = None
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            peaks.append(measure_peak(step))
        warned.append(any("budget" in str(warning.message) for warning in heard))
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in (x, *model.parameters())]
        seen.append([each.clone() for each in (*gradients, *model.buffers(), extra, torch.get_rng_state())])
    return peaks, warned, seen


def check(case, compiler="aot_eager"):
    """The gradients are eager's. A step that passes its budget has warned. The advised floor holds."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x, extra = Step(case), torch.randn(N, N, requires_grad=True), torch.rand(N, N)
    plain = copy.deepcopy(model)
    plain.way = WAYS["traced" if case.way == "region" else case.way]  # torch's would run the Python twice.

    def compiled(budget):
        return ac_compile.compile(copy.deepcopy(model), budget, compiler=compiler, tiling=False)

    with torch._inductor.config.patch(fallback_random=True), brief_search():
        try:
            compiled(1)(x, extra.clone())
        except ac_compile.BudgetError as error:
            budget = int(case.room * case.calls * error.floor)
        ours = compiled(budget)
        peaks, warned, _ = train(case, ours, x, extra, "nothing")
        peaks[:2] = [peak - LEFT_BY_TRACING for peak in peaks[:2]]
        silent = [peak for peak, told in zip(peaks, warned, strict=True) if not told]
        assert max(silent, default=0) <= budget, ("over in silence", peaks, budget)
        assert case.calls > 1 or max(peaks) <= budget, ("the floor does not hold", peaks, budget)
        ours.load_state_dict(plain.state_dict())
        found = train(case, ours, x, extra, case.disturbance, steps=2)[2]
    expected = train(case, plain, x, extra, case.disturbance, steps=2)[2]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
