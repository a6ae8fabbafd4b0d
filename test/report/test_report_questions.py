"""Adapters, quantized weights, GPUs, rivals and lengths: against counts by hand, PEFT and real steps."""

import copy
import json
import math

import pytest
import torch
import transformers as hf
from report_models import BATCH, HIDDEN, LAYERS, LLAMA, PARAMETERS, WIDTH, stack, write_config
from torch import nn
from torch.utils.checkpoint import checkpoint

import ac_compile
from ac_compile import explain
from ac_compile.cost.devices import MAPPED_ANEW
from ac_compile.cost.hardware import find_hardware
from ac_compile.report import layers
from ac_compile.report.hub import LossOf
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
GIB = 2**30
VOCABULARY, KEYS, ROTARY_BYTES = 128256, 1024, 2 * 64 * 4


def llama_3(width, wide, depth):
    """Its config, a layer's matrices, and the number of its other weights."""
    sizes = {"hidden_size": width, "intermediate_size": wide, "num_hidden_layers": depth}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
    config = LLAMA | sizes | heads | {"vocab_size": VOCABULARY, "max_position_embeddings": 2**20}
    matrices = [(width, width)] * 2 + [(width, KEYS)] * 2 + [(width, wide)] * 3
    return config, matrices * depth, 2 * VOCABULARY * width + (2 * depth + 1) * width


@pytest.mark.slow
def test_qlora_of_an_8b_fits_a_4090(plan, tmp_path):
    config, matrices, others = llama_3(4096, 14336, 32)
    options = "--dtype bf16 --lora 16 --quantize nf4 --seq 8k --device 4090"
    code, data, _ = plan(write_config(tmp_path, **config), *options.split())
    packed, adapters = sum(a * b for a, b in matrices), sum(16 * (a + b) for a, b in matrices)
    assert (packed + others, adapters) == (8_030_261_248, 41_943_040)  # As Meta and PEFT give them.
    assert data["weights"] == packed // 2 + 4 * packed // 64 + 2 * others + 4 * adapters + ROTARY_BYTES
    assert (code, data["gradients"], data["optimizer"]) == (0, 4 * adapters, 8 * adapters)
    assert [rival["fits"] for rival in data["rivals"]] == [False, True, True, True, True]
    assert data["longest_seq"] > 4 * 8192


@pytest.mark.slow
def test_a_70b_fits_sixteen_h100s(plan, tmp_path):
    config, matrices, others = llama_3(8192, 28672, 80)
    options = "--dtype bf16 --gpus 16 --seq 8k --device h100"
    code, data, _ = plan(write_config(tmp_path, **config), *options.split())
    weights = sum(a * b for a, b in matrices) + others
    assert (code, weights) == (0, 70_553_706_496)
    assert (data["weights"] - ROTARY_BYTES, data["gradients"]) == (2 * weights // 16,) * 2
    assert data["optimizer"] == 4 * weights // 16 and data["gathered"] > 2 * 2 * (weights - others) // 80


@pytest.mark.slow
def test_lora_on_an_8b_fits_one_h100_at_512k_tokens(plan, tmp_path):
    config, matrices, others = llama_3(4096, 14336, 32)
    options = "--dtype bf16 --lora 16 --seq 512k --device h100"
    code, data, printed = plan(write_config(tmp_path, **config), *options.split())
    frozen, adapters = sum(a * b for a, b in matrices) + others, sum(16 * (a + b) for a, b in matrices)
    assert (data["weights"], data["gradients"]) == (2 * frozen + 4 * adapters + ROTARY_BYTES, 4 * adapters)
    assert code == 0 and data["total"] < 77.1 * GIB and "outputs are held at a time" in printed.out
    assert [rival["fits"] for rival in data["rivals"]] == [False, False, False, False, True]


def tiny(kind, **fields):
    with torch.device("meta"):
        config = hf.AutoConfig.for_model(**LLAMA | {"model_type": kind, "use_cache": False} | fields)
        tokens = torch.empty(2, 16, dtype=torch.long)
        return hf.AutoModelForCausalLM.from_config(config), {"input_ids": tokens, "labels": tokens}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("kind", "targets"), [("gpt2", "all-linear"), ("llama", ["q_proj", "mlp.up_proj"])])
def test_adapters_are_those_that_peft_makes(kind, targets):
    peft = pytest.importorskip("peft")
    model, batch = tiny(kind)
    report = explain(LossOf(model), batch, device="t4", lora=4, lora_targets=targets)
    assert all(weight.requires_grad for weight in model.parameters())
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets))
    theirs = explain(LossOf(adapted), batch, device="t4")
    assert report.gradients == 4 * adapted.get_nb_trainable_parameters()[0]
    assert (report.weights, report.peak) == (theirs.weights, pytest.approx(theirs.peak, rel=0.03))


@pytest.mark.parametrize(
    ("quantize", "matrices"),
    [("int8", PARAMETERS + 4 * LAYERS * (WIDTH + HIDDEN)), ("NF4", PARAMETERS // 2 + 4 * PARAMETERS // 64)],
)
def test_quantized_weights_have_scales_and_are_unpacked_in_the_step(quantize, matrices):
    model, (x,) = stack(batch=1)
    report, adapters = explain(model, x, quantize=quantize, lora=1), 4 * LAYERS * 2 * (WIDTH + HIDDEN)
    assert (report.weights, report.gradients) == (matrices + adapters, adapters)
    assert report.floor > 4 * WIDTH * HIDDEN > explain(model, x, lora=1).floor


@pytest.mark.parametrize(
    ("fields", "packed", "scales"),
    [
        ({"load_in_4bit": True}, 1280, 4 * 40),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 1280, 40 + 7 * 4),
        ({"quant_method": "gptq", "bits": 8}, 2560, 4 * (5 * 16 + 2 * 32)),
    ],
)
def test_a_configs_quantization_is_read(plan, tmp_path, fields, packed, scales):
    config = write_config(tmp_path, **LLAMA, quantization_config=fields)
    _, data, printed = plan(config, "--lora", 1, "--lora-targets", "q_proj,v_proj", "--device", "l4")
    assert data["weights"] == packed + scales + 4 * (2 * 64 * 16 + 3 * 16 + 2 * 32 + 2 * 4)
    assert ("'gptq' weights are counted as int8" in printed.out) == ("bits" in fields)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_deep_model_drops_outputs_only_where_compile_can(quantize):
    model, _ = tiny("llama", num_hidden_layers=48, max_position_embeddings=512)
    tokens = torch.empty(2, 512, dtype=torch.long, device="meta")
    batch = {"input_ids": tokens, "labels": tokens}
    words = " ".join(
        str(explain(LossOf(model), batch, budget=1000, device="l4", lora=1, quantize=quantize)).split()
    )
    assert ("outputs are held at a time" in words) == (quantize == "nf4")
    assert ("llm_int8_threshold=0" in words) == (quantize == "int8")
    assert "a batch of 1 with 2 accumulated micro-steps" in words


def test_ddps_buckets_and_earlier_micro_steps_each_hold_the_gradients_again(plan):
    options = "report_models:one_block", "--device", "a10"
    alone, together = (
        plan(*options)[1],
        plan(*options, "--gpus", 4, "--strategy", "DDP", "--accumulate", 8)[1],
    )
    assert (alone["buckets"], alone["accumulated"]) == (0, 0)
    assert together["buckets"] == together["accumulated"] == together["gradients"] == alone["weights"]
    assert together["total"] == alone["total"] + 2 * alone["weights"]
    assert together["python"].startswith("torch._dynamo.config.optimize_ddp = False; model = ")


def test_fsdp_pads_its_shards_and_gathers_whole_blocks():
    one, five = (explain(*stack(), device="l40s", gpus=gpus) for gpus in (1, 5))
    shard = 4 * LAYERS * (math.ceil(HIDDEN / 5) * WIDTH + math.ceil(WIDTH / 5) * HIDDEN)
    assert five.weights == five.gradients == shard
    assert five.peak > one.peak + 2 * 4 * PARAMETERS // LAYERS


@pytest.mark.slow
def test_under_fsdp_the_logits_exist_whole_even_where_tiles_would_be_faster():
    model, _ = tiny("llama", vocab_size=2**14, max_position_embeddings=640, num_hidden_layers=2)
    tokens, logits = torch.empty(1, 640, dtype=torch.long, device="meta"), 4 * 640 * 2**14
    assert logits > MAPPED_ANEW  # Their page faults are what makes tiles faster.
    batch = {"input_ids": tokens, "labels": tokens}
    alone = explain(LossOf(model), batch, device="t4").floor  # A CPU's would be read back, which is slow.
    sharded = explain(LossOf(model), batch, device="cpu", gpus=2).floor
    assert alone < logits < sharded


@pytest.mark.parametrize("name", ["RTX 4090", "rtx4090", "4090", " GeForce RTX-4090 24GB"])
def test_a_card_has_many_names(name):
    assert find_hardware(name).name == "rtx4090" and 23 * GIB < find_hardware(name).memory < 24 * GIB


class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


@pytest.mark.slow
def test_the_rivals_peaks_are_near_those_of_stock_torch_compile():
    model, (x,) = stack(batch=8 * BATCH, layers=4)
    plain, checkpointing, fused, _, ours = explain(model, x, budget="min").rivals
    twin = copy.deepcopy(model)
    twin.blocks = nn.ModuleList(map(Checkpointed, twin.blocks))
    for rival, compiled in (plain, torch.compile(model)), (checkpointing, torch.compile(twin)):
        compiled(x).backward()
        compiled.zero_grad()
        assert rival.peak == pytest.approx(measure_peak(lambda run=compiled: run(x).backward()), rel=0.15)
    assert ours.peak < fused.peak <= checkpointing.peak and plain.slowdown < checkpointing.slowdown


def test_the_longest_sequence_is_borne_out_by_planning_it(plan, tmp_path):
    config = write_config(tmp_path, **LLAMA | {"max_position_embeddings": 2**20})
    options = config, "--device", "t4", "--budget", "2MiB"
    _, data, printed = plan(*options, "--seq", 512)
    longest = data["longest_seq"]
    assert f"The longest sequence that fits is about {longest:,} tokens" in printed.out
    assert [plan(*options, "--seq", seq)[0] for seq in (longest, int(1.25 * longest))] == [0, 1]


def test_no_sequence_is_longer_than_the_configs_positions(plan, tmp_path):
    _, data, printed = plan(write_config(tmp_path, **LLAMA), "--device", "b200")
    assert data["longest_seq"] == 16 and "All 16 positions of the config fit" in printed.out


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["60%", "min"])
def test_the_line_of_python_gets_a_step_that_is_within_the_reports_peak(tmp_path, budget):
    model, (x,) = stack(batch=8 * BATCH, layers=2)
    (report := explain(model, x, budget=budget)).to_json(tmp_path / "report.json")
    line, names = json.loads((tmp_path / "report.json").read_text())["python"], {"model": model}
    exec(line, {"ac_compile": ac_compile}, names)
    names["model"](x).backward()
    model.zero_grad()
    assert line in str(report)
    assert measure_peak(lambda: names["model"](x).backward()) <= report.peak <= report.budget


@pytest.mark.slow
def test_a_few_layers_stand_for_all_of_a_deep_model(monkeypatch):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 6, "sliding_window": 4}
    model, batch = tiny(
        "qwen2", num_hidden_layers=12, num_key_value_heads=1, use_sliding_window=True, **kinds
    )
    assert [each.traced for each in layers.repeated_layers(model)] == [3]
    shortened = explain(LossOf(model), batch, device="3090")
    monkeypatch.setattr(layers, "FEWEST", 13)
    whole = explain(LossOf(model), batch, device="3090")
    assert len(model.model.layers) == 12 and str(shortened) == str(whole)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"lora": 0}, ValueError, "lora=0 is out of range"),
        ({"lora": True}, TypeError, "lora=True is not a whole number"),
        ({"lora": 2, "lora_targets": "q_proj"}, ValueError, "'q_proj' matches no linear layer.*up, down"),
        ({"lora_targets": ["up"]}, ValueError, "have no rank"),
        ({"quantize": "fp8"}, ValueError, "quantize='fp8' is not known. Use nf4 or int8"),
        ({"gpus": -2}, ValueError, "gpus=-2 is out of range"),
        ({"strategy": "zero3"}, ValueError, "strategy='zero3' is not known. Use fsdp or ddp"),
        ({"accumulate": 1.5}, TypeError, "accumulate=1.5 is not a whole number"),
    ],
)
def test_bad_input_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        explain(*stack(), **keywords)
