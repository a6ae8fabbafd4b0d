from dataclasses import replace

import pytest
import torch
from report_models import BATCH, HIDDEN, UP_LINE, WIDTH, Block, stack
from torch import fx, nn

import ac_compile
from ac_compile.joint.names import module_name, source_line
from ac_compile.plan import TensorInfo, folded


def node_with(**meta):
    node = fx.Graph().placeholder("x")
    node.meta.update(meta)
    return node


@pytest.mark.parametrize(
    ("paths", "name"),
    [
        (["L['self']._modules['layers']._modules['0']._modules['mlp']"], "layers.0.mlp"),
        (["L['model'].model.layers[12].mlp"], "model.layers.12.mlp"),
        (["getattr(getattr(L['fn'], '0').branch, '3')"], "0.branch.3"),
        (["L['self']._orig_mod.head"], "head"),
        (["G['encoder'].norm"], "encoder.norm"),
        (["L['self'].heads['a b']"], "heads.a b"),
        (["L['self'].attn", "G['__import_transformers_dot_models'].apply_rotary_pos_emb"], "attn"),
    ],
)
def test_dynamos_spellings_become_module_names(paths, name):
    assert module_name(node_with(nn_module_stack={path: (path, nn.Module) for path in paths})) == name


def test_the_source_is_the_innermost_frame_outside_torch_even_under_a_folder_named_torch():
    files = ["/home/me/train.py", "/envs/torch/lib/model.py", nn.functional.__file__, ac_compile.__file__]
    trace = "".join(f'  File "{file}", line {line}, in f\n' for line, file in enumerate(files, 1))
    assert source_line(node_with(stack_trace=trace)) == "model.py:2"


@pytest.mark.parametrize(
    ("layers", "name"),
    [([4], "h.4.mlp.0"), ([0, 1, 2, 10, 11, 7], "h.{0-2,7,10-11}.mlp.0"), ([0, 2, 4, 6], "h.*.mlp.0")],
)
def test_a_folded_row_lists_its_layers(layers, name):
    tensor = TensorInfo("mm", "", "", (2,), "float32", 8)
    assert folded([replace(tensor, module=f"h.{layer}.mlp.0") for layer in layers]).module == name


def test_a_name_cannot_steer_the_terminal():
    assert TensorInfo("mm", "a\x1b[2J\nb", "", (), "int8", 1).label() == r"mm int8[] a\x1b[2J\nb"


@pytest.mark.assumption
def test_a_plans_modules_are_those_of_named_modules():
    model = nn.Sequential(Block(), nn.Sequential(nn.Linear(WIDTH, WIDTH), Block()))
    with ac_compile.record_plans() as plans:
        torch.compile(model, backend=ac_compile.backend(compiler="aot_eager"))(*stack()[1])
    named = {tensor.module for tensor in plans[0].saved}
    assert {"0.up", "1.0", "1.1.up"} <= named <= dict(model.named_modules()).keys()


def test_a_budget_error_names_tensors_as_the_report_does():
    model, args = stack(layers=1)
    with pytest.raises(ac_compile.BudgetError) as refusal:
        torch.compile(model, backend=ac_compile.backend("1KiB", compiler="aot_eager"))(*args)
    assert f"float32[{BATCH}, {HIDDEN}] blocks.0 (report_models.py:{UP_LINE + 1})" in str(refusal.value)
