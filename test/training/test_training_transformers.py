"""Transformers models as they are loaded, with Trainer and LoRA."""

import copy
import gc
import importlib
import logging.handlers
from pathlib import Path

import pytest
import torch
from tiny_transformers import FAMILIES, gpt2, hf, llama, text
from trainer_runs import examples, run_trainer, with_lora
from training_kit import EXACT, check_half, train

import ac_compile

pytestmark = [pytest.mark.filterwarnings("ignore::FutureWarning"), pytest.mark.usefixtures("briefly")]


def loss(result):
    return result.loss


@pytest.fixture
def no_full_collections():
    """As in a process with many objects, where one seldom happens to fall between two graphs."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 10**9)
    yield
    gc.set_threshold(*thresholds)


@pytest.mark.parametrize("family", ["t5", "whisper", "vit"])
def test_a_first_step_takes_half_the_memory(family, no_full_collections):
    model, batch = FAMILIES[family]()
    # An older Dynamo stops at Whisper's copy of its config, and the caches then cross graphs.
    is_cut_up = family == "whisper" and torch.__version__ < "2.13"
    check_half(model.train(), [batch(8, 64)], loss, share=0.65 if is_cut_up else 0.5)


@pytest.mark.assumption
def test_gradient_checkpointing_hides_no_layer_and_is_left_as_it_was(device, monkeypatch):
    logged = logging.handlers.BufferingHandler(capacity=10**6)
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "handlers", [logged])
    model, _ = llama(layers=1)
    model.to(device).train().gradient_checkpointing_enable()
    hooks, batches = dict(model.get_input_embeddings()._forward_hooks), [text(4, 32, device)]
    _, expected = train(copy.deepcopy(model), batches, loss)
    with ac_compile.record_plans() as plans:
        _, found = train(ac_compile.compile(model, "1GiB", fullgraph=True, **EXACT), batches, loss)
    torch.testing.assert_close(found, expected)
    assert any(
        tensor.module.startswith("model.layers.0.mlp") for tensor in (*plans[0].saved, *plans[0].recomputed)
    )
    assert hooks and model.get_input_embeddings()._forward_hooks == hooks
    assert not [record for record in logged.buffer if record.levelno >= logging.ERROR]


def test_gradient_checkpointing_with_no_budget_takes_the_memory_that_it_does_in_eager():
    model, batches = llama(layers=4)[0].train(), [text(8, 64) | {"use_cache": False}]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    (usual,), expected = train(copy.deepcopy(model), batches, loss)
    (peak,), found = train(ac_compile.compile(model, **EXACT), batches, loss)
    assert peak <= 1.25 * usual
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_trainer_with_lora_gives_an_unbudgeted_runs_losses(tmp_path):
    """In bf16, with dropout, accumulation and padded batches of changing length."""
    peft = pytest.importorskip("peft")
    model, dataset = with_lora(gpt2(layers=1)[0]), examples(text)
    plain = ac_compile.compile(copy.deepcopy(model), **EXACT)
    expected = run_trainer(plain, dataset, steps=8)
    budget = int(0.95 * max(expected.peaks))  # One layer's attention scores are most of it.
    with ac_compile.record_plans() as plans:
        found = run_trainer(ac_compile.compile(model, budget, **EXACT), dataset, steps=8)
    assert found.losses == expected.losses and len(found.losses) == 8
    assert plans[-1].recomputed
    assert max(found.peaks) <= budget

    ours, theirs = (run.trainer.evaluate(dataset[:4])["eval_loss"] for run in (found, expected))
    assert ours == theirs
    prompt = {"input_ids": dataset[0]["input_ids"][None, :4], "max_new_tokens": 3, "pad_token_id": 0}
    assert torch.equal(model.eval().generate(**prompt), plain.eval().generate(**prompt))
    model.save_pretrained(tmp_path)
    assert peft.load_peft_weights(str(tmp_path)).keys() == peft.get_peft_model_state_dict(plain).keys()


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return lambda name, *options: importlib.import_module(name).main(["--compiler", "aot_eager", *options])


def test_the_plain_loop_example_learns(example):
    losses = example("plain_loop", "--steps", "2", "--budget", "100%")
    assert losses[1] < losses[0]


def test_the_trainer_example_runs(example, tmp_path):
    pytest.importorskip("peft")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "a": 3, "b": 4}, unk_token="end"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(tmp_path)
    gpt2(layers=1)[0].save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b a b\n\n" * 4)
    with ac_compile.record_plans() as plans:
        losses = example(
            "trainer_lora", "--model", str(tmp_path), "--text", str(tmp_path / "text"), "--steps", "1"
        )
    assert len(losses) == 1 and plans


@pytest.mark.slow
def test_mixtrals_custom_op_is_repeated_to_meet_a_budget_that_checkpointing_meets():
    sizes = {"hidden_size": 16, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.MixtralConfig(vocab_size=64, num_hidden_layers=3, num_local_experts=4, **sizes)
    model, batches = hf.MixtralForCausalLM(config).train(), [text(4, 64) | {"use_cache": False}]
    model.activation_checkpointing_enable()
    check_half(model, batches, loss, share=1.05)


def test_the_librarys_custom_op_is_repeated_in_an_uncompiled_block_that_was_never_checkpointed():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Parameter(torch.randn(2, 16, 256) / 4), torch.nn.Linear(256, 16)

        def forward(self, x):
            ends = torch.tensor([len(x) // 2, len(x)], dtype=torch.int32)
            return x + self.down(torch.ops.transformers.grouped_mm_fallback(x, self.up, ends).sin())

    importlib.import_module("transformers.integrations.moe")
    model = torch.nn.Sequential(*(Experts() for _ in range(12)))
    check_half(model, [(torch.randn(512, 16),)], torch.sum, share=0.3, compiler="eager")


def test_weights_that_autocast_has_cast_are_repeated_with_their_block(device):
    """Its cache would keep them until the forward ends, and so through the loss."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "use_cache": False}
    model = (
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=2048, num_hidden_layers=8, **sizes)).to(device).train()
    )
    model.gradient_checkpointing_enable()
    batch = text(4, 32, device)

    def loss_of():
        with torch.autocast(device, torch.bfloat16):
            return model(**batch).loss

    def step(run):
        model.zero_grad(set_to_none=False)
        peak = ac_compile.testing.measure_peak(lambda: run().backward())
        return peak, [parameter.grad.clone() for parameter in model.parameters()]

    step(loss_of)
    budget, expected = step(loss_of)
    ours = ac_compile.compile(loss_of, budget, compiler="eager")
    for peak, found in (step(ours), step(ours)):
        assert peak <= budget
        torch.testing.assert_close(found, expected)
