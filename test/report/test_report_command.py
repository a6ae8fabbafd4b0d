import json
import os
import socket
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import torch
from report_models import BATCH, HIDDEN, LLAMA, WIDTH, write_config
from transformers import AutoConfig

from ac_compile.report import command, config_limits, hub
from ac_compile.report.configs import read_config
from ac_compile.report.options import parser
from ac_compile.report.subject import Wanted

ONE_BLOCK = "report_models:one_block"
WEIGHTS = 2 * 4 * WIDTH * HIDDEN
# Embedding and head, attention, MLP and three norms; then the rotary frequencies, twice, in float32.
LLAMA_PARAMETERS, LLAMA_BUFFER_BYTES = 2 * 64 * 16 + 4 * 16 * 16 + 3 * 16 * 32 + 3 * 16, 2 * 4 * 4


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was asked"))


def test_a_transformers_config_is_planned_for_a_gpu_that_is_not_here(plan, tmp_path):
    write_config(tmp_path, **LLAMA)
    options = "--batch 2 --seq 32 --dtype bf16 --device a100-40gb --budget 60GiB --html page.html"
    code, data, printed = plan(tmp_path, *options.split())
    assert code == 0 and data["fits"] and data["estimate"]
    assert data["model"] == "LlamaForCausalLM (2 x 32 tokens, bfloat16)"
    assert data["weights"] == 2 * LLAMA_PARAMETERS + LLAMA_BUFFER_BYTES
    assert data["optimizer"] == 2 * 2 * LLAMA_PARAMETERS
    held = data["weights"] + data["optimizer"] + data["inputs"] + data["device"]["reserve"]
    assert data["budget"] == data["device"]["memory"] - held
    names = {(row["module"], row["op"]) for row in data["tensors"]}
    assert {("model.layers.0.self_attn", "attention"), ("lm_head", "gradient")} <= names
    assert all(row["module"].split(".")[0] in ("", "model", "lm_head") for row in data["tensors"])
    for words in ("an estimate", "less than the 60.0 GiB asked for", "more than the 16 positions"):
        assert words in printed.out and words in (tmp_path / "page.html").read_text()
    assert "tracing the backward" in printed.err


def test_the_largest_batch_is_borne_out_by_planning_it(plan):
    options = ONE_BLOCK, "--budget", "600KiB", "--quiet"
    code, data, printed = plan(*options, "--batch", 100)
    largest = data["largest_batch"]
    assert code == 0 and f"about {largest}." in printed.out and printed.err == ""
    assert plan(*options, "--batch", largest)[0] == 0
    code, data, printed = plan(*options, "--batch", int(1.05 * largest))
    assert code == 1 and not data["fits"] and "Does not fit" in printed.out
    assert data["largest_batch"] == pytest.approx(largest, rel=0.02)


def test_the_optimizers_state_decides_whether_it_fits(plan):
    _, data, _ = plan(ONE_BLOCK, "--optimizer", "none", "--budget", "min")
    memory = f"{data['total'] + WEIGHTS}B"
    assert data["total"] == WEIGHTS + 4 * BATCH * WIDTH + data["floor"]
    assert plan(ONE_BLOCK, "--memory", memory, "--optimizer", "momentum")[0] == 0
    code, data, _ = plan(ONE_BLOCK, "--memory", memory)
    assert (code, data["optimizer"]) == (1, 2 * WEIGHTS) and data["largest_batch"] < BATCH


@pytest.mark.parametrize(("flag", "weights"), [("--dtype", WEIGHTS // 2), ("--autocast", WEIGHTS)])
def test_half_precision(plan, flag, weights):
    _, data, _ = plan(ONE_BLOCK, flag, "bf16", "--device", "a100-40gb", "--optimizer", "adamw-fp32")
    assert data["weights"] == weights and data["optimizer"] == 3 * WEIGHTS - (flag == "--autocast") * WEIGHTS
    assert {row["dtype"] for row in data["tensors"] if row["op"] == "mm"} == {"bfloat16"}


@pytest.mark.parametrize(
    ("fields", "kind", "labels"),
    [
        ({"model_type": "bert"}, "BertForMaskedLM", (3, 512)),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, "BertForSeq", (3,)),
        ({"model_type": "t5", "num_layers": 1}, "T5ForConditionalGeneration", (3, 2048)),
        ({"model_type": "vit"}, "ViTForImageClassification", (3,)),
    ],
)
def test_the_batch_suits_the_models_head(tmp_path, fields, kind, labels):
    config = write_config(tmp_path, **fields, num_hidden_layers=1)
    subject = hub.from_transformers(str(config), Wanted(3, None, None))
    assert subject.name.startswith(kind) and subject.step.kwargs["labels"].shape == labels
    assert all(tensor.is_meta for tensor in subject.step.model_tensors())


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["--seq", "4k"], "seq", 4096),
        (["--seq-len", "4,096"], "seq", 4096),
        (["--batch-size= 8"], "batch", 8),
        (["--dtype", "torch.BFloat16"], "dtype", torch.bfloat16),
        (["--memory", "24 GB"], "memory", 24 * 10**9),
        (["--optimizer", "AdamW_8bit"], "optimizer", "adamw-8bit"),
    ],
)
def test_options_are_read_as_people_type_them(words, name, value):
    assert getattr(parser().parse_args(["plan", "model", *words]), name) == value


def refusal(capsys, *words):
    assert command.main(["plan", *map(str, words), "--quiet"]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("\n") == 1
    return printed.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: MODEL"),
        ("missing.json", "'missing.json' does not exist"),
        ("./missing/folder", "'./missing/folder' does not exist"),
        (".", "has no config.json"),
        ("missing.py:build", "'missing.py' does not exist"),
        ("no_such_package.models:build", "No module named 'no_such_package'"),
        ("report_models:nothing", "has no function 'nothing'"),
        ("report_models:forgets_the_inputs", "returned a Stack"),
        ("report_models:fails", "raised KeyError: 'no such dataset'"),
        (f"{ONE_BLOCK} --seq 8", "unexpected keyword argument 'seq'"),
        (f"{ONE_BLOCK} --batch 0", "--batch/--batch-size: '0' is not a whole number"),
        (f"{ONE_BLOCK} --seq 4.096", "'4.096' is not a whole number"),
        (f"{ONE_BLOCK} --budget 60", "'60' has no unit"),
        (f"{ONE_BLOCK} --budget 1,5GiB", "has a comma"),
        (f"{ONE_BLOCK} --memory 50%", "'50%' is not a size"),
        (f"{ONE_BLOCK} --memory -24GiB", "'-24GiB' is not a size above zero"),
        (f"{ONE_BLOCK} --lora 8 --lora-targets qproj", "'qproj' matches no linear layer"),
        (f"{ONE_BLOCK} --gpus 1m", "gpus=1048576 is out of range"),
        ("org/model --seq 999999999", "999,999,999 tokens is more than the 16,777,216"),
        (f"{ONE_BLOCK} --dtype int4", "'int4' is not known"),
        (f"{ONE_BLOCK} --device v100", "device='v100' is not known"),
        (f"{ONE_BLOCK} --html nowhere/page.html", "folder of 'nowhere/page.html' does not exist"),
        (f"{ONE_BLOCK} --html . ", "is a folder"),
        (f"{ONE_BLOCK} --html same --json ./same", "would overwrite the file of --html"),
        (". --json config.json", "would overwrite the model's config"),
    ],
)
def test_bad_input_gets_one_line(capsys, words, message):
    assert message in refusal(capsys, *words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "llama",', "not a valid JSON file"),
        ('{"hidden_size": 8}', "Unrecognized model"),
        ("[]", "it holds a list"),
        ('{"model_type": "lama"}', "'lama' is not known to Transformers. Did you mean 'llama'?"),
        ('{"model_type": ["llama"]}', "['llama'] is not known"),
        ('{"model_type": "llama", "num_hidden_layers": -3}', "num_hidden_layers is -3. Give a number from 1"),
        ('{"model_type": "gpt2", "n_layer": 1000000}', "n_layer is 1000000"),
        ('{"model_type": "resnet", "depths": [3, 1000000]}', "depths[1] is 1000000. Give a number from 0 to"),
        ('{"model_type": "gptj", "max_position_embeddings": 1000000000000}', "embeddings is 1000000000000"),
        ('{"model_type": "bert", "num_labels": 1e9}', "num_labels is 1000000000.0"),
        ('{"model_type": "bert", "a": [{"b": {"c": [[-99999999999]]}}]}', "a[0].b.c[0][0] is -99999999999"),
        pytest.param(json.dumps({"depths": [1] * 300_000}), "depths has 300,000 entries", id="long"),
        pytest.param('{"a": ' * 99 + "0" + "}" * 99, "is nested 33 deep", id="deep"),
        ('{"model_type": "llava", "text_config": {"vocab_size": 0}}', "vocab_size is 0"),
        ('{"model_type": "llama", "architectures": "LlamaForCausalLM"}', 'Write ["LlamaForCausalLM"]'),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        (
            '{"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}',
            "Write a function",
        ),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}', "needs code of its own"),
    ],
)
def test_a_config_that_cannot_be_used_gets_one_line(capsys, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    assert message in refusal(capsys, "config.json")


@pytest.mark.parametrize(
    ("fields", "limit", "message"),
    [
        ({"model_type": "albert", "inner_group_num": 10**6}, "MOST_REGISTERED", "inner_group_num is 1000000"),
        ({"model_type": "levit", "image_size": 2**14}, "MOST_CALLS", "image_size is 16384"),
    ],
)
def test_a_model_that_takes_for_ever_to_build_is_stopped(
    capsys, tmp_path, monkeypatch, fields, limit, message
):
    monkeypatch.setattr(config_limits, limit, getattr(config_limits, limit) // 32)
    assert message in refusal(capsys, write_config(tmp_path, **fields))
    assert sys.getprofile() is None
    torch.nn.Sequential(torch.nn.Identity())  # A hook that was left behind would raise.


def test_the_configs_of_large_published_models_are_within_the_limits():
    kinds = "llama4", "deepseek_v3", "qwen2_5_vl", "gemma3n", "doge", "mamba2", "switch_transformers", "swin"
    for kind in kinds:
        config_limits.check_numbers(json.loads(AutoConfig.for_model(kind).to_json_string(use_diff=False)))
    config_limits.check_numbers(
        {
            "max_position_embeddings": 10 * 2**20,
            "rope_parameters": {"rope_theta": 10**9},
            "tokenizer_model_max_length": 10**30,
            "label2id": {"layers": 21_000},
            "no_rope_layers": [1, 0],
        }
    )


@pytest.mark.parametrize("closed", ["stdout", "stderr"])
def test_a_reader_that_has_gone_changes_nothing_else(plan, monkeypatch, closed):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:  # Closing it flushes, as exiting does.
        patch.setattr(sys, closed, pipe)
        code, data, printed = plan(ONE_BLOCK)
    assert code == 0 and data["fits"] and "ac-compile:" not in printed.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark_reads_like_any_other(tmp_path, encoding):
    (tmp_path / "marked.json").write_text(json.dumps(LLAMA, indent=1), encoding=encoding, newline="\r\n")
    write_config(tmp_path, **LLAMA)
    assert read_config("marked.json").to_diff_dict() == read_config("config.json").to_diff_dict()


def test_a_missing_optional_package_gets_one_line(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'transformers>=5'" in refusal(capsys, "org/model")


def test_a_fault_of_ours_is_neither_a_miss_nor_bad_input(monkeypatch, capsys):
    monkeypatch.setattr(command, "study", lambda *_: [][0])
    assert command.main(["plan", ONE_BLOCK]) == 3
    assert "IndexError" in capsys.readouterr().err


@pytest.mark.slow
def test_the_console_script_finds_a_file_and_importing_obeys_the_switch(tmp_path, monkeypatch):
    (script,) = entry_points(group="console_scripts", name="ac-compile")
    (tmp_path / "mine.py").write_text(
        "import logging\nlog = open('left_open.txt', 'w')\n"
        "def build():\n    logging.getLogger('ac_compile').info('heard')\n    log.write('flushed')\n"
    )
    monkeypatch.setenv("AC_COMPILE_LOG", "1")
    code = f"import sys, {script.module} as script; sys.exit(script.{script.attr}())"
    done = subprocess.run(
        [sys.executable, "-c", code, "plan", "mine.py:build"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "[ac_compile] heard\nac-compile: mine.py:build returned a NoneType" in done.stderr
    assert (tmp_path / "left_open.txt").read_text() == "flushed"
