"""A whole step as a loop over parts of its batch: right where micro-batches are not, and within budget."""

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

import ac_compile
from ac_compile.inductor import calling, loops
from ac_compile.joint import turns
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly", "small_tiles")
COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
BATCH, LENGTH, WIDTH, CLASSES = 12, 48, 16, 24


class Tagger(nn.Module):
    def __init__(self, between=nn.Identity, loss=F.cross_entropy):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), between(), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(3)
        )
        self.loss = loss

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block(F.layer_norm(x, [WIDTH]))
        return self.loss(self.head(x).flatten(0, 1), labels.flatten())


def batch(length=LENGTH, device="cpu"):
    """Each row has its own number of labels, and the first has none."""
    tokens, labels = torch.randint(CLASSES, (2, BATCH, length), device=device).unbind()
    is_padding = torch.arange(length, device=device) >= 4 * torch.arange(BATCH, device=device)[:, None]
    return tokens.clone(), labels.masked_fill(is_padding, -100)


def results(run, model, args):
    torch.manual_seed(1)
    loss = run(*args)
    return loss, *torch.autograd.grad(0.3 * loss, list(model.parameters()))


def compiled(model, args, budget, compiler="aot_eager", dynamic=None):
    run = torch.compile(model, backend=ac_compile.backend(budget, compiler=compiler), dynamic=dynamic)
    with ac_compile.record_plans() as plans, calling.eager_draws():
        found = results(run, model, args)
    return run, found, plans[-1]


def is_loop(plan):
    return any("turns of a loop" in region for region in plan.tiled)


def dropout():
    return nn.Dropout(0.2)


@pytest.mark.assumption
@pytest.mark.parametrize(
    ("between", "compiler"),
    [
        (nn.Identity, "aot_eager"),
        (dropout, "aot_eager"),
        pytest.param(dropout, "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_loop_has_eagers_gradients_and_its_planned_peak(between, compiler, device):
    model, args = Tagger(between).to(device), batch(device=device)
    run, found, plan = compiled(model, args, "min", compiler)
    assert is_loop(plan)
    torch.testing.assert_close(found, results(model, model, args))
    assert any("mm" in info.op and info.shape == (WIDTH, 2 * WIDTH) for info in plan.saved)
    scalars = 2 * 512 if device == "cuda" else 64  # The scaled loss and its gradient are the test's own.
    assert 0.97 * plan.peak <= measure_peak(lambda: results(run, model, args)) <= plan.peak + scalars


def test_the_peak_of_micro_batches_is_met():
    model, args = Tagger(), batch(length=4096)  # On a short one, launches cost more than repeats.

    def by_hand():
        for part in zip(*(arg.chunk(6) for arg in args), strict=True):
            model(*part).backward()
        model.zero_grad()

    budget = measure_peak(by_hand)
    run, _, plan = compiled(model, args, budget)
    assert is_loop(plan)
    assert measure_peak(lambda: results(run, model, args)) <= budget


class Adapted(nn.Module):
    """Its frozen weights are far larger than its activations, as in a LoRA fine-tune on short rows."""

    def __init__(self, width=512):
        super().__init__()
        self.scales = nn.Parameter(torch.ones(4, width))
        self.register_buffer("frozen", torch.randn(4, width, width) / width**0.5)

    def forward(self, x):
        for scale, weight in zip(self.scales, self.frozen.unbind(), strict=True):
            x = (x * scale).relu().square() @ weight
        return x.square().mean()


def test_large_weights_get_fewer_turns_that_repeat_a_little():
    model, args = Adapted(), (torch.randn(4, 16, 512),)
    budget = int(0.35 * measure_peak(lambda: results(model, model, args)))
    run, found, plan = compiled(model, args, budget)
    assert "in 2 turns of a loop" in plan.tiled[0]
    torch.testing.assert_close(found, results(model, model, args))
    assert measure_peak(lambda: results(run, model, args)) <= budget


class OverTheBatch(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


def contrastive(logits, _):
    rows = F.normalize(logits.unflatten(0, (BATCH, -1)).mean(1))
    return F.cross_entropy(rows @ rows.roll(1, 1).T, torch.arange(BATCH))


@pytest.mark.parametrize(
    "options",
    [{"between": lambda: OverTheBatch(2 * WIDTH)}, {"loss": contrastive}],
    ids=["batch norm", "contrastive"],
)
def test_rows_that_depend_on_each_other_stay_right(options):
    model, args = Tagger(**options), batch()
    torch.testing.assert_close(compiled(model, args, "min")[1], results(model, model, args))


@pytest.mark.parametrize("compiler", COMPILERS)
def test_one_loop_serves_lengths_that_vary(compiler):
    model, args = Tagger(), batch()
    for arg in args:
        torch._dynamo.mark_dynamic(arg, 1, min=32, max=LENGTH)
    run, _, plan = compiled(model, args, "min", compiler)
    assert is_loop(plan)
    for length in (LENGTH, 41, 33):
        args = batch(length)
        torch.testing.assert_close(results(run, model, args), results(model, model, args))
        assert measure_peak(lambda args=args: results(run, model, args)) <= plan.peak + 64


@pytest.mark.parametrize("compiler", COMPILERS)
def test_an_input_gets_its_rows_of_gradient_in_each_of_two_backwards(compiler):
    block, x = Tagger().blocks[0], torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)

    def step(x):
        for _ in range(4):
            x = block(x)
        return x.square().mean()

    with ac_compile.record_plans() as plans:
        loss = torch.compile(step, backend=ac_compile.backend("min", compiler=compiler))(x)
    assert is_loop(plans[-1])
    leaves = [x, *block.parameters()]
    expected = torch.autograd.grad(step(x), leaves)
    for retains in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves, retain_graph=retains), expected)


def test_half_precision_is_no_further_from_float64_than_twice_eager():
    model, args = Tagger(), batch()
    exact = results(model.bfloat16().double(), model, args)[1:]
    _, found, plan = compiled(model.bfloat16(), args, "min")
    assert is_loop(plan)

    def error(gradients):
        return sum((ours - true).norm() for ours, true in zip(gradients, exact, strict=True))

    assert error(found[1:]) <= 2 * error(results(model, model, args)[1:])


@pytest.mark.slow
def test_a_loop_comes_whole_from_the_cache():
    model, args = Tagger(dropout), batch()
    _, expected, plan = compiled(model, args, "min", "inductor")
    torch.compiler.reset()
    hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
    _, found, cached = compiled(model, args, "min", "inductor")
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] > hits
    assert is_loop(cached)
    assert cached.peak == plan.peak
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_inductor_never_stores_the_whole_batchs_random_numbers():
    weight, x = torch.randn(4, 128, requires_grad=True), torch.randn(16, 4, 64, 4)

    def step(x):
        return F.dropout((x @ weight).tanh(), 0.2).sin().logsumexp(-1).mean()

    run = torch.compile(step, backend=ac_compile.backend("min"))
    run(x).backward()
    assert measure_peak(lambda: run(x).backward()) < 0.5 * (x @ weight).nbytes


def test_a_bodys_source_stays_on_the_line_that_inductor_makes_a_comment_of():
    graph, root, source = fx.Graph(), nn.Module(), "def call(args):\n    pass\n"
    root.body = nn.Identity()
    graph.output(call := graph.call_function(turns.repeat, (graph.get_attr("body"), 2, "[]", [], [], [])))
    module = fx.GraphModule(root, graph)
    loops.call_compiled_bodies(module, lambda _: source)
    assert "\n" not in call.format_node()
    assert loops.body_of(call) == source
