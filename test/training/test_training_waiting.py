"""A run with changing lengths starts uncompiled, compiles a few plans once, and then compiles nothing."""

import copy
import random
import warnings

import pytest
import torch
import transformers as hf
from tiny_transformers import VOCABULARY, WIDTH, text
from torch.nn import functional as F
from training_kit import EXACT, Block, Stack, rows, train

import ac_compile
from ac_compile.graph import compiled as compiled_graphs
from ac_compile.segments import graphs, sections
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
LENGTHS = 40, 56, 64, 48, 100, 24, 128, 77, 90, 33
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def llama(layers=4, vocabulary=VOCABULARY, use_cache=False):
    sizes = {"hidden_size": 2 * WIDTH, "intermediate_size": 8 * WIDTH, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, use_cache=use_cache, **sizes)
    return hf.LlamaForCausalLM(config).train()


def loss_of(result):
    return result.loss


def checkpointed(model, batches):
    """Its highest peak, and its gradients."""
    twin = copy.deepcopy(model)
    twin.activation_checkpointing_enable()
    peaks, gradients = train(twin, batches, loss_of)
    return max(peaks), gradients


class Work:
    """After each step, how many plans have been compiled. And the nodes of each graph that has one."""

    def __init__(self):
        self.plans, self.after_each, self.nodes = 0, [], {}

    def measure(self, step):
        peak = measure_peak(step)
        self.after_each.append(self.plans)
        return peak


@pytest.fixture
def work(monkeypatch):
    found, compile_, ask = Work(), compiled_graphs.CompiledGraph._compile, graphs.PlannedGraph.ask

    def counting(*args, **kwargs):
        found.plans += 1
        return compile_(*args, **kwargs)

    def noting(graph, question):
        found.nodes[graph] = len(graph.kept.module.graph.nodes)
        return ask(graph, question)

    monkeypatch.setattr(compiled_graphs.CompiledGraph, "_compile", counting)
    monkeypatch.setattr(graphs.PlannedGraph, "ask", noting)
    return found


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_at_checkpointings_peak_one_block_is_compiled_on_a_few_plans(compiler, work):
    model, batches = llama(), [text(4, length) for length in LENGTHS]
    budget, expected = checkpointed(model, batches)
    ac_compile.compile(model, budget, compiler=compiler)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(budget|Could not compile)")
        peaks, found = train(model, batches, loss_of, work.measure)
    assert max(peaks) <= budget
    torch.testing.assert_close(found, expected, **CLOSE)
    assert work.after_each[:2] == [0, 0] and 1 <= work.after_each[-1] <= 4
    assert len(work.nodes) == 1 and max(work.nodes.values()) < 150
    assert not any(vars(tensor) for batch in batches for tensor in batch.values())


def test_with_plenty_of_memory_only_the_plans_that_repeat_nothing_are_built(monkeypatch):
    monkeypatch.setattr(sections, "LEAST_SHARED", 40)
    for model, batch, loss in (
        (llama(), text(4, 32), loss_of),
        (Stack(12), (rows(),), lambda result: result),
    ):
        with ac_compile.record_plans() as plans:
            train(ac_compile.compile(model, "1GiB", **EXACT), [batch] * 4, loss)
        assert any(plan.saved for plan in plans) and not any(plan.recomputed for plan in plans)


def test_a_batch_that_seldom_comes_is_never_compiled_for(work):
    """As an epoch's last. One that keeps coming is."""
    model = ac_compile.compile(llama(), "1GiB", **EXACT)
    train(model, [text(4, 32)] * 4, loss_of, work.measure)
    train(model, [text(3, 32), text(4, 32), text(4, 32)], loss_of, work.measure)
    assert work.after_each[2:] == [work.after_each[2]] * 5
    train(model, [text(3, 32)] * 2, loss_of, work.measure)
    assert work.after_each[-1] > work.after_each[3]


def test_the_first_batchs_length_costs_no_compilation_when_it_comes_again(work):
    """Its graph had fixed sizes, and Dynamo now runs the dynamic one."""
    model = ac_compile.compile(Stack(), "1GiB", blocks=Block, **EXACT)
    train(model, [(rows(count=count),) for count in (1000, 1010, 1020, 1010, 1000)], measure=work.measure)
    assert work.after_each[-1] == work.after_each[-2]


def test_blocks_that_do_not_fit_uncompiled_are_compiled_in_the_first_step(work):
    model, batches = llama(), [text(4, 128)] * 2
    peak, expected = checkpointed(model, batches)
    budget = int(0.85 * peak)
    peaks, found = train(
        ac_compile.compile(model, budget, compiler="aot_eager"), batches, loss_of, work.measure
    )
    assert max(peaks) <= budget and work.after_each[0] and max(work.nodes.values()) < 150
    torch.testing.assert_close(found, expected, **CLOSE)


def test_logits_that_do_not_fit_are_tiled_from_the_first_step_even_with_a_break_after_the_loss():
    model, batch = llama(vocabulary=2048), text(4, 64)
    budget = checkpointed(model, [batch])[0] // 2

    def step(batch):
        loss = F.cross_entropy(model(batch["input_ids"]).logits.flatten(0, 1), batch["input_ids"].flatten())
        torch._dynamo.graph_break()
        return loss

    compiled = ac_compile.compile(step, budget, compiler="aot_eager")
    assert measure_peak(lambda: compiled(batch).backward()) <= budget


@pytest.mark.assumption
def test_a_break_inside_the_model_has_its_blocks_compiled_apart(work):
    """As with TRL's loss head. The vocabulary is too wide for eager code to be trusted with the logits."""

    class Chunked(hf.LlamaForCausalLM):
        def forward(self, input_ids, **_):
            hidden = self.model(input_ids).last_hidden_state
            torch._dynamo.graph_break()
            return hf.modeling_outputs.CausalLMOutput(loss=self.lm_head(hidden[:, -1]).square().mean())

    model, batches = Chunked(llama(vocabulary=2048).config).train(), [text(4, 64)] * 4
    peak, expected = checkpointed(model, batches)
    peaks, found = train(ac_compile.compile(model, 2 * peak, **EXACT), batches, loss_of, work.measure)
    assert max(peaks) <= 2 * peak and max(graph.role is graphs.Role.BLOCK for graph in work.nodes)
    assert max(work.nodes.values()) < 150
    torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="An older Dynamo cannot be told which sizes vary.")
def test_code_after_a_break_is_traced_once_if_the_length_is_known_to_vary():
    model = llama(layers=2)

    @torch.compiler.disable  # What a graph returns would carry its marks.
    def shifted(logits, ids):
        return logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()

    def step(batch):
        logits, labels = shifted(model(batch["input_ids"]).logits, batch["input_ids"])
        return F.cross_entropy(logits, labels)

    compiled, traced = ac_compile.compile(step, "1GiB", largest=(2, 128), **EXACT), []
    for length in (90, 77, 100):
        batch = text(2, length)
        torch.testing.assert_close(compiled(batch), step(batch), **CLOSE)
        traced.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert len(set(traced)) == 1


def test_eager_code_that_passes_the_estimate_is_told_of_and_then_traced():
    model, batch = llama(), text(4, 64)
    budget = 2 * checkpointed(model, [batch])[0]

    def step(batch):
        hidden = model.model(batch["input_ids"]).last_hidden_state.flatten(0, 1)
        return (hidden[:, None] - hidden).square().sum(-1).add(1).log().mean()

    compiled = ac_compile.compile(step, budget, compiler="aot_eager")
    with pytest.warns(UserWarning, match="over the budget.*traced whole"):
        compiled(batch).backward()
    model.zero_grad()
    assert measure_peak(lambda: compiled(batch).backward()) <= budget


def test_adapters_that_are_switched_off_and_on_in_each_step_settle(work):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))

    def step(model, batch):
        with torch.no_grad(), model.disable_adapter():
            reference = model(**batch).logits
        return (model(**batch).logits - reference).square().mean()

    plain, compiled, traced = copy.deepcopy(model), ac_compile.compile(step, "1GiB", **EXACT), []
    for length in (40, 56, 48, 44, 52, 36):
        for each, function in ((model, compiled), (plain, step)):
            torch.manual_seed(length)
            work.measure(lambda each=each, f=function, n=length: f(each, text(2, n)).backward())
        traced.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert len(set(traced[2:])) == 1 and len(set(work.after_each[6:])) == 1
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)), **CLOSE)


def test_blocks_share_a_mask_and_hold_no_copy_of_it():
    """A write to it between the passes still leaves the repeats what they first read."""

    class Masked(Block):
        def forward(self, x, mask):
            return super().forward(x * mask.mean(-1, keepdim=True))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(Masked() for _ in range(8))

        def forward(self, x, mask):
            for block in self.blocks:
                x = block(x, mask)
            return x.square().mean()

    model, x, mask = Model(), rows(count=256), torch.rand(256, 256)
    _, (expected,) = train(copy.deepcopy(model), [(x, mask)])
    ac_compile.compile(model, "min", blocks=Masked, **EXACT)
    assert train(model, [(x, mask)])[0][0] < 4 * mask.nbytes
    model.zero_grad()
    loss = model(x, mask)
    mask.data.zero_()
    loss.backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


def test_code_that_is_measured_at_other_sizes_keeps_every_budget_that_it_is_planned_for(work):
    """Against the allocator, with more lengths than any list of ranges has."""
    lengths = [600, 500, *random.Random(0).sample(range(64, 2048), 14)]
    model, batches = Stack(8), [(rows(count=count),) for count in lengths]
    usual, expected = train(copy.deepcopy(model), batches)
    budget = max(usual) // 3
    ac_compile.compile(model, budget, blocks=Block, **EXACT)
    peaks, found = train(model, batches, measure=work.measure)
    assert max(peaks) <= budget and sum(peak > 0.7 * budget for peak in peaks) >= 6
    torch.testing.assert_close(found, expected)
    # Two traces, with graphs for the first block, the others and the loss.
    assert work.after_each[-1] <= 3 + 3 * 3


@pytest.mark.parametrize(
    ("compiler", "form"), [("eager", "shape"), ("eager", "batch"), ("aot_eager", "shape")]
)
def test_a_largest_batch_that_cannot_fit_is_refused_at_the_start(compiler, form):
    small, large = text(2, 32), text(2, 512)
    options = {"compiler": compiler, "tiling": False, "largest": (2, 512) if form == "shape" else large}
    model = llama(layers=1)
    with pytest.raises(
        ac_compile.BudgetError, match=r"the largest batch, (input_ids )?\[2, 512\]"
    ) as refusal:
        ac_compile.compile(model, 2 * checkpointed(model, [small])[0], **options)(**small)
    needed = checkpointed(model, [large])[0]
    assert refusal.value.floor <= 1.1 * needed
    if form == "shape":
        budget = int(1.1 * needed)
        assert max(train(ac_compile.compile(model, budget, **options), [small, large], loss_of)[0]) <= budget


@pytest.mark.parametrize("largest", [4096, "8x4096", (8, 0), (8, 4096.0), ()])
def test_largest_is_a_batch_or_a_shape(largest):
    with pytest.raises(TypeError, match=r"neither a batch nor a shape.*such as"):
        ac_compile.compile(Stack(), "1GiB", largest=largest)


def test_largest_has_to_match_an_argument():
    with pytest.raises(ValueError, match=r"largest has \[8, 4, 2\].*The call has \[1024, 16\]"):
        ac_compile.compile(Stack(), "1GiB", largest=(8, 4, 2))(rows())


@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_summary_is_printed_once_the_plans_have_settled(is_wanted, capsys, monkeypatch):
    monkeypatch.setenv("AC_COMPILE_PROGRESS", str(int(is_wanted)))
    model, batches = Stack(8), [(rows(),)] * 8
    budget = train(copy.deepcopy(model), batches[:1])[0][0] // 2
    assert ac_compile.summary(ac_compile.compile(model, budget, compiler="eager")) is None
    peaks, _ = train(model, batches)
    found, printed = ac_compile.summary(model), capsys.readouterr().err
    assert (found.budget, found.steps, found.parts) == (budget, 8, 8)
    assert max(peaks) <= found.peak <= budget
    assert 4 <= found.recomputed < 8 and found.time_over_checkpointing == pytest.approx(
        (24 + found.recomputed) / 32, 0.02
    )
    assert list(found.uncompiled) == ["everything"]
    assert printed.count(f"{found.recomputed} recomputed") == is_wanted


def test_the_summary_says_why_a_block_is_not_compiled():
    class Breaking(Block):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    model = Stack(4)
    model.blocks[1] = Breaking()
    step = ac_compile.compile(lambda x: model(x), "2MiB", **EXACT)
    step(rows()).backward()
    assert "Uncompiled: Breaking, as Dynamo cannot trace it whole." in str(ac_compile.summary(step))
    with pytest.raises(TypeError, match="Stack is not compiled"):
        ac_compile.summary(model)
