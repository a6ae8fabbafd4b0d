"""The CUDA path, on a stand-in for an H100. See stage.py for what that can show."""

from functools import partial

import backstage
import pytest
import scenes
import torch
from properties import run_briefly

from ac_compile.inductor._torch import tuning

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.backends.cuda.is_built(), reason="only a CPU build takes the stand-in's device"),
]


@pytest.fixture(scope="session")
def rehearse(tmp_path_factory):
    with backstage.start(tmp_path_factory.mktemp("stage")) as process:
        yield lambda *call, **keywords: process.submit(*call, **keywords).result()


def check_peak(outcome):
    assert outcome.peak <= outcome.plan.peak, "the step took more than its plan"
    assert outcome.plan.peak <= 1.03 * outcome.peak


@pytest.mark.parametrize(
    ("model", "attention", "entry"),
    [
        (scenes.llama, "flash", "compile"),
        (scenes.padded_llama, "cudnn", "backend"),
        (scenes.resnet, None, "backend"),
        (scenes.unet, None, "backend"),
    ],
    ids=["llama", "padded llama", "resnet", "unet"],
)
def test_half_the_peak_is_met_by_the_second_attempt(rehearse, model, attention, entry):
    outcome = rehearse(scenes.train, model, attention, entry=entry)
    check_peak(outcome)
    assert outcome.plan.peak <= outcome.plan.budget and outcome.attempts <= 2
    assert f"{attention}_attention" in outcome.operators if attention else "convolution" in outcome.operators
    assert outcome.planned == pytest.approx(outcome.plan.peak, rel=0.1)
    assert outcome.kernels and all(tuning.OURS in kernel for kernel in outcome.kernels)


def test_a_padded_head_with_dropout_before_it_is_tiled_with_no_trial_on_the_device(rehearse):
    """The stand-in has no memory, so a trial of the padding would raise."""
    outcome = rehearse(scenes.train, partial(scenes.gpt2, layers=1), "efficient")
    check_peak(outcome)
    assert outcome.plan.peak <= outcome.plan.budget and outcome.attempts <= 2
    assert any("50257" in text for text in outcome.plan.tiled)
    assert "efficient_attention" in outcome.operators
    assert any("50264" in kernel for kernel in outcome.kernels)


def test_attentions_dropout_can_be_replayed_in_the_pass_that_drew_it(rehearse):
    outcome = rehearse(run_briefly, scenes.train, partial(scenes.gpt2, layers=1), "efficient", "min")
    check_peak(outcome)
    assert any("attention" in tensor.op for tensor in outcome.plan.recomputed)


def test_the_loss_of_one_long_row_is_tiled_and_its_mask_left_to_flash_attention(rehearse):
    outcome = rehearse(scenes.train, partial(scenes.long_llama, layers=1), "flash", entry="compile")
    check_peak(outcome)
    assert outcome.plan.peak <= outcome.plan.budget and outcome.attempts <= 2
    assert any("128256] in" in text for text in outcome.plan.tiled)
    assert "flash_attention" in outcome.operators


def test_a_budget_below_the_blocks_inputs_is_met_by_offload(rehearse):
    layers, block_input = 32, 2 * 16 * 4096 * 2048
    build, budget = partial(scenes.llama, layers=layers), 10 * 2**30  # 2.7 GiB of that are gradients.
    outcome, copied = rehearse(run_briefly, scenes.train_with_offload, build, budget)
    assert outcome.peak <= outcome.plan.peak <= budget < 2.7 * 2**30 + layers * block_input
    assert outcome.plan.peak <= 1.1 * outcome.peak and copied > layers * block_input / 2


def test_fusion_keeps_to_the_plan_in_a_loop_with_totals_and_concatenations(rehearse):
    outcome = rehearse(scenes.train, scenes.llama, "flash", "min", "compile")
    check_peak(outcome)
    assert "turns of a loop" in outcome.plan.tiled[0] and outcome.plan.peak <= 1.03 * outcome.planned


def test_a_mix_order_reductions_workspace_is_planned_for(rehearse):
    outcome = rehearse(scenes.train, scenes.norms, budget=None)
    assert any("MixOrderReduction" in kernel for kernel in outcome.kernels)
    assert outcome.peak <= min(outcome.plan.peak, outcome.planned)


def test_a_mix_order_reduction_serves_shorter_batches_too(rehearse):
    graphs, kernels = rehearse(scenes.graphs_for_lengths, scenes.norms, 2**14, 1000)
    assert graphs == 1 and any("MixOrderReduction" in kernel for kernel in kernels)


@pytest.mark.parametrize("lengths", [(1024, 1001), (1001, 1024)])
def test_cudnns_attention_serves_masks_of_any_length(rehearse, lengths):
    assert rehearse(scenes.graphs_for_lengths, scenes.masked_attention, *lengths)[0] == 1


def test_a_fault_that_only_the_gpus_graph_has_is_caught(rehearse):
    with pytest.raises(AssertionError, match="more than its plan"):
        check_peak(rehearse(scenes.train_without_counting_attention))


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
@pytest.mark.parametrize("is_autocast", [False, True])
def test_explain_takes_the_gpus_own_graph_and_the_cpus_is_near_it(rehearse, is_autocast, briefly):
    own, is_cudas = rehearse(run_briefly, scenes.explain_llama, is_autocast)
    assert is_cudas and scenes.explain_llama(is_autocast) == (pytest.approx(own, rel=0.05), False)


@pytest.mark.parametrize("is_closure", [False, True])
def test_explain_moves_a_model_to_the_gpu_where_it_can(rehearse, is_closure):
    peak, is_cudas = rehearse(run_briefly, scenes.explain_on_the_host, is_closure)
    assert peak > 0 and is_cudas != is_closure
