"""Offload, the optimizer in the backward, experts, and what is said when nothing fits."""

import warnings
from dataclasses import replace

import pytest
import torch
import transformers as hf
from report_models import LLAMA, PARAMETERS, stack, write_config

import ac_compile
from ac_compile import explain
from ac_compile.cost.hardware import find_hardware
from ac_compile.report import report
from ac_compile.report.adapters import Tuning, adapted
from ac_compile.report.capture import Example
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
SMALL = LLAMA | {"hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": 12, "vocab_size": 128}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
EXPERTS = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = (
    LLAMA | EXPERTS | dict.fromkeys(("num_experts", "num_local_experts"), 4) | {"moe_intermediate_size": 16}
)


def drop(parameter):
    parameter.grad = None


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    ["--lora 4 --offload 64MiB", "--optimizer-in-backward", "--optimizer-in-backward --offload 64MiB"],
)
def test_a_real_step_takes_the_peak_that_was_planned(options, plan, tmp_path):
    """Small copies of the jobs in docs/benchmarks.md."""
    config, budget = SMALL | {"tie_word_embeddings": "--lora" not in options}, 1_500_000
    words = f"--seq 512 --device cpu --budget {budget}B -q {options}"
    code, data, _ = plan(write_config(tmp_path, **config), *words.split())
    assert code == 0 and bool(data["host"]) == ("offload" in options) == ("offload=" in data["python"])
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**config, use_cache=False))
    if "--lora" in options:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    for parameter in model.parameters() if "backward" in options else ():
        parameter.register_post_accumulate_grad_hook(drop)
    exec(data["python"], {"ac_compile": ac_compile}, {"model": model})
    tokens, peaks = torch.randint(128, (1, 512)), []
    for _ in range(4):
        model.zero_grad()
        peaks.append(measure_peak(lambda: model(input_ids=tokens, labels=tokens).loss.backward()))
    assert max(peaks) <= budget and peaks[-1] == pytest.approx(data["peak"], rel=0.1)
    assert bool(ac_compile.summary(model).host) == bool(data["host"])


def test_offload_makes_a_plan_quicker_within_the_hosts_memory():
    model, batch = stack(batch=512, layers=64)
    block_input = batch[0].nbytes
    options = {"device": "t4", "budget": 40 * block_input}
    without, roomy, short = (
        explain(model, batch, **options, offload=each) for each in (0, "1GiB", 50 * block_input)
    )
    assert roomy.fits and without.host == 0 < short.host <= 50 * block_input < roomy.host
    assert roomy.plan.slowdown < short.plan.slowdown
    _, checkpointing, _, with_offload, _ = without.rivals
    assert with_offload.peak < checkpointing.peak - 40 * block_input  # Gradients take their place.


def test_an_optimizer_in_the_backward_leaves_no_gradients():
    model, batch = stack(batch=1, layers=24)
    usual, dropping = (
        explain(model, batch, device="t4", optimizer_in_backward=each) for each in (False, True)
    )
    assert dropping.gradients == 0 and usual.peak - dropping.peak > 20 * 4 * PARAMETERS // 3 - 2**15
    with pytest.raises(ValueError, match="cannot accumulate 4 micro-steps"):
        explain(model, batch, optimizer_in_backward=True, accumulate=4)


def test_what_is_said_to_fit_does_and_no_line_is_given_until_then(plan, tmp_path):
    config = write_config(
        tmp_path, **SMALL | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    )
    words = config, "--dtype", "bf16", "--seq", "64", "-q"
    code, data, printed = plan(*words, "--device", "t4", "--memory", "8GiB")
    assert code == 1 and data["python"] is None and "ac_compile.compile(" not in printed.out
    gpus, card = data["would_fit"]["gpus"], data["would_fit"]["card"]
    assert f"on {gpus} of these under FSDP, or on one {card}." in printed.out
    assert plan(*words, "--device", "t4", "--memory", "8GiB", "--gpus", gpus)[0] == 0
    assert plan(*words, "--device", card)[0] == 0


def test_offload_is_advised_where_it_is_enough():
    model, batch = stack(batch=4096, layers=24)
    options = {"device": "h100", "optimizer_in_backward": True}
    budget = explain(model, batch, **options, budget="min").floor - 1
    advised = str(explain(model, batch, **options, budget=budget)).split("would fit with ")[1].split()[0]
    assert explain(model, batch, **options, budget=budget, offload=advised).fits


def test_a_card_that_is_not_known_says_what_it_is_priced_as(monkeypatch):
    unknown = replace(find_hardware("h100"), name="NVIDIA RTX PRO 6000")
    assert "not a card that is known" not in str(explain(*stack(), device="h100"))
    monkeypatch.setattr(report, "find_hardware", lambda *_: unknown)
    assert "taken to be those of the h100" in str(explain(*stack()))


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        *((kind, ()) for kind in ("qwen3_moe", "qwen2_moe", "mixtral", "gpt_oss", "phimoe")),
        ("qwen3_moe", ("q_proj", "gate_proj", "up_proj")),
        ("mixtral", ("w2",)),
    ],
)
def test_experts_get_the_adapters_that_peft_gives_them(kind, targets):
    peft = pytest.importorskip("peft")
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**EXPERTS | {"model_type": kind}))
    ours = adapted(Example.of(model, ()), Tuning(4, targets)).model
    theirs = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=list(targets) or "all-linear"))
    trained = sum(each.numel() for each in ours.parameters() if each.requires_grad)
    assert trained == theirs.get_nb_trainable_parameters()[0]


def test_what_the_libraries_skip_in_a_mixture_is_said_and_dynamo_says_nothing(plan, tmp_path):
    config = write_config(
        tmp_path, **EXPERTS | {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    )
    torch._dynamo.utils.warn_once_cache.clear()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        _, data, printed = plan(
            config, *["--dtype", "bf16", "--lora", "4", "--quantize", "nf4", "--device", "h100", "-q"]
        )
    for words in ("not counted as nf4", "the experts have no adapters", "mxfp4 weights are counted unpacked"):
        assert any(words in note for note in data["notes"])
    assert printed.err == "" and [each for each in heard if "Dynamo" in str(each.message)] == []


def test_a_multimodal_config_is_planned_for_text_from_its_first_layers(plan, tmp_path):
    vision = {
        "model_type": "siglip_vision_model",
        "num_hidden_layers": 12,
        "hidden_size": 16,
        "num_attention_heads": 2,
    }
    names = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}
    config = write_config(tmp_path, **names, text_config=SMALL, vision_config=vision, image_token_index=1)
    code, data, printed = plan(config, "--seq", 32, "--device", "h100")
    assert code == 0 and any("text alone" in note for note in data["notes"])
    assert printed.err.count("tracing the backward") == 1
