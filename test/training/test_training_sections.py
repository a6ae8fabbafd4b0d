"""Equal blocks are found without `blocks=`, and the whole graph takes over where sections will not do."""

import copy

import pytest
import torch
from helpers import Rescale
from tiny_transformers import FAMILIES
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from training_kit import EXACT, WIDTH, Block, Stack, check_half, quantized, rows, train

import ac_compile
from ac_compile.graph import CompiledGraph
from ac_compile.segments import graphs, sections

pytestmark = pytest.mark.usefixtures("briefly")
DEPTH = 12


@pytest.fixture(autouse=True)
def small_models_count(monkeypatch):
    monkeypatch.setattr(sections, "LEAST_SHARED", 40)
    monkeypatch.setattr(sections, "LEAST_SHARED_IF_DYNAMIC", 40)


@pytest.fixture
def compiled(monkeypatch):
    """The number of nodes in each graph that is compiled."""
    sizes, seen, ask = [], set(), graphs.PlannedGraph.ask

    def noting(graph, question):
        if graph not in seen:
            seen.add(graph)
            sizes.append(len(graph.kept.module.graph.nodes))
        return ask(graph, question)

    monkeypatch.setattr(graphs.PlannedGraph, "ask", noting)
    return sizes


def is_cut(sizes):
    return max(sizes) < 30


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_equal_blocks_are_compiled_once(compiler, compiled):
    peaks, budget = check_half(Stack(DEPTH), [(rows(),)] * 3, compiler=compiler)
    assert is_cut(compiled) and len(compiled) == 3  # The first block's input needs no gradient.
    assert peaks[-1] > 0.8 * budget


def test_sections_draw_as_eager_does(compiled):
    check_half(Stack(DEPTH, dropout=0.2), [(rows(),)] * 3)
    assert is_cut(compiled)


def test_a_head_that_is_planned_and_then_fails_to_compile_runs_in_every_step(monkeypatch):
    def failing(graph, *args, compile_once=CompiledGraph._compile, **kwargs):
        code = graph.source.kept.module.code
        if "square" in code and code.count("gelu(") < 2:
            raise RuntimeError("no kernel for this")
        return compile_once(graph, *args, **kwargs)

    monkeypatch.setattr(CompiledGraph, "_compile", failing)
    with pytest.warns(UserWarning, match="Could not compile.*no kernel for this"):
        check_half(Stack(DEPTH), [(rows(),)] * 3)


class Scaled(Block):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return super().forward(x) * self.factor


def test_blocks_that_differ_in_a_number_or_a_frozen_weight_get_graphs_of_their_own(compiled):
    model = Stack(0)
    model.blocks.extend(Scaled(0.5 if place == 5 else 1.0) for place in range(DEPTH))
    model.blocks[7].up.weight.requires_grad_(False)
    check_half(model, [(rows(),)] * 3)
    assert is_cut(compiled) and len(compiled) == 5


class Steep(Scaled):
    def forward(self, x):
        return Rescale.apply(Block.forward(self, x), self.factor)


@pytest.mark.assumption
def test_custom_functions_are_equal_only_if_their_backwards_are_too(compiled):
    model = Stack(0)
    model.blocks.extend(Steep(0.5 if place == 5 else 1.0) for place in range(DEPTH))
    check_half(model, [(rows(),)] * 2)
    assert len(compiled) == 4


class Steadied(Block):
    def forward(self, x):
        with torch.no_grad():
            mean = x.mean(-1, keepdim=True)
        y = super().forward(x - mean)
        with torch.no_grad():
            mean = y.mean(-1, keepdim=True)
        return y - mean


@pytest.mark.assumption
def test_a_no_grad_inside_a_block_stays_in_its_section(compiled):
    model = Stack(0)
    model.blocks.extend(Steadied() for _ in range(DEPTH))
    check_half(model, [(rows(),)] * 2)
    assert len(compiled) == 3


def test_blocks_with_int8_weights_are_compiled_once_and_repeat_their_products(compiled):
    with ac_compile.record_plans() as plans:
        check_half(quantized(DEPTH, "int8"), [(rows(count=4096)[None],)] * 2, share=0.3, tiling=True)
    assert len(compiled) == 3 and any("int8_scaled_mm" in x.label() for p in plans for x in p.recomputed)


class Conditioned(Block):
    def forward(self, x, condition):
        return super().forward(x + condition)


class Skipping(nn.Module):
    """Every block reads one computed tensor, which is not contiguous. The head has the stem's weight."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Conditioned() for _ in range(DEPTH))

    def forward(self, x):
        x = first = self.stem(x)
        condition = (self.stem.weight @ x.T).sin().T
        for block in self.blocks:
            x = block(x, condition)
        return (self.stem(x) + first).square().mean()


def test_values_and_weights_that_several_sections_read(compiled):
    check_half(Skipping(), [(rows(),)] * 3)
    assert is_cut(compiled)


def test_lengths_that_vary(compiled):
    check_half(Stack(DEPTH), [(rows(count=count),) for count in (1024, 700, 900, 1024, 300)])
    assert is_cut(compiled)


class Inside(Stack):
    def __init__(self, context):
        super().__init__(DEPTH)
        self.context = context

    def forward(self, x):
        with self.context():
            return super().forward(x)


@pytest.mark.assumption
def test_an_autocast_reaches_every_section(compiled):
    check_half(Inside(lambda: torch.autocast("cpu", torch.bfloat16)), [(rows(),)] * 3, share=0.6)
    assert is_cut(compiled)


@pytest.mark.parametrize(
    "build",
    [lambda: Inside(lambda: sdpa_kernel(SDPBackend.MATH)), lambda: Stack(DEPTH, lambda x: x.mul_(0.9))],
    ids=["a setting", "a write"],
)
def test_what_cannot_cross_a_cut_keeps_the_graph_whole(build, compiled):
    check_half(build(), [(rows(),)] * 2)
    assert len(compiled) == 1


def test_a_budget_that_only_the_whole_graph_meets_holds_from_the_first_step(compiled):
    model, batches = Stack(DEPTH), [(rows(),)] * 2
    (floor, _), _ = train(ac_compile.compile(copy.deepcopy(model), "min", **EXACT), batches)
    (usual, _), _ = train(copy.deepcopy(model), batches)
    check_half(model, batches, share=1.02 * floor / usual)
    assert not is_cut(compiled[-1:]) and is_cut(compiled[1:-1])


def test_sizes_that_sections_have_served_stay_with_them_when_a_larger_one_needs_the_whole_graph(compiled):
    model, small, large = Stack(DEPTH), (rows(count=256),), (rows(count=4096),)
    budget = int(0.7 * train(copy.deepcopy(model), [small])[0][0])
    ac_compile.compile(model, budget, compiler="aot_eager", dynamic=False)
    with ac_compile.record_plans() as before:
        train(model, [small] * 2)
    assert is_cut(compiled)
    assert train(model, [large])[0][0] <= budget and not is_cut(compiled)
    with ac_compile.record_plans() as after:
        assert train(model, [small])[0][0] <= budget
    assert len(after) > 1 and all(plan in before for plan in after)


@pytest.mark.parametrize(("family", "use_cache"), [("llama", True), ("gpt2", False)])
def test_transformers_with_padding_and_dropout(family, use_cache, compiled):
    model, batch = FAMILIES[family](layers=6)
    batches = [batch(4, 64) | {"use_cache": use_cache} for _ in range(3)]
    check_half(model.train(), batches, lambda result: result.loss, share=0.8 if use_cache else 0.6)
    assert len(compiled) == 3


@pytest.mark.parametrize(("share", "is_tiled"), [(0.6, False), (0.1, True)])
def test_named_blocks_start_without_tiles_only_if_the_budget_is_ample(share, is_tiled):
    model, batches = Stack(2 * DEPTH), [(rows(count=4096),)]
    with ac_compile.record_plans() as plans:
        check_half(model, batches, share=share, blocks=Block, tiling=True)
    assert any(plan.tiled for plan in plans) == is_tiled


class FrozenStem(nn.Module):
    """Eager does not save what the stem makes, and each block's leanest plan would make its own from it."""

    def __init__(self, returns_it):
        super().__init__()
        self.blocks, self.returns_it = nn.ModuleList(Conditioned() for _ in range(DEPTH)), returns_it

    def forward(self, x):
        condition = x.cos()
        for block in self.blocks:
            x = block(x, condition)
        return x.square().mean(), condition if self.returns_it else None


@pytest.mark.parametrize("returns_it", [False, True])
def test_an_input_is_copied_only_if_the_caller_can_reach_it(returns_it, compiled):
    def loss_of(result):
        if returns_it:
            result[1].data.zero_()
        return result[0]

    check_half(FrozenStem(returns_it), [(rows(),)] * 2, loss_of, share=0.3 if returns_it else 0.15)
    assert is_cut(compiled)


def test_what_is_merged_from_a_frozen_weight_is_made_again():
    class Merging(Block):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(WIDTH, 2**13), requires_grad=False)

        def forward(self, x):
            return x + (x @ (self.table + self.down.bias[:, None])).sin()[:, :WIDTH]

    model = Stack(0)
    model.blocks.extend(Merging() for _ in range(24))
    check_half(model, [(rows(count=2),)] * 2, share=0.25)
