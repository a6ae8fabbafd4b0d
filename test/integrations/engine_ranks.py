"""Run by torchrun on two ranks: FSDP1 and DeepSpeed, against themselves with each block checkpointed."""

import copy
import datetime
import functools
import gc
import os
import sys
import warnings
from unittest import mock

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint
from training_kit import Block, Stack, rows

import ac_compile
from ac_compile.testing import measure_peak

STEPS = 3


class Checkpointed(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()


def losses_and_peaks(loss_of, backward, step):
    """Each loss depends on every earlier step's gradients, on both ranks."""
    torch.manual_seed(dist.get_rank())
    losses, peaks = [], []
    for _ in range(STEPS):
        x = rows(count=4096 - 512 * dist.get_rank())
        peaks.append(measure_peak(lambda x=x: (losses.append(loss_of(x)), backward(losses[-1]))))
        step()
    return [loss.item() for loss in losses], peaks


def check(set_up, room):
    """`set_up(model)` gives the engine, its backward and its optimizer's step."""
    model = Stack(depth=8, dropout=0.1)
    theirs = copy.deepcopy(model)
    theirs.__class__ = Checkpointed
    expected, usual = losses_and_peaks(*set_up(theirs))
    engine, *rest = set_up(model)
    budget = int(room * max(usual))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This step may take|Could not compile")
        ours = ac_compile.compile(lambda x: engine(x), budget, compiler="aot_eager", tiling=False)
        found, peaks = losses_and_peaks(ours, *rest)
    torch.testing.assert_close(found, expected)
    assert max(peaks) <= budget, (peaks, budget)
    return [round(peak / max(usual), 2) for peak in peaks]


def fsdp1(model, **settings):
    policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
    engine = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **settings)
    optimizer = torch.optim.SGD(engine.parameters(), 0.05)
    return engine, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad())


def zero(model, stage):
    import deepspeed

    sizes = {"reduce_bucket_size": 4096}
    if stage == 3:  # Or weights as small as these would stay gathered.
        sizes |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, **sizes},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    # It would spend a minute compiling a faster all-reduce.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine, engine.backward, engine.step


def zero3_frees_the_weights_between_the_passes():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(16)))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    engine, backward, _ = zero(model, 3)
    ours, losses = ac_compile.compile(lambda x: engine(x).sum(), "1GiB"), []
    peak = measure_peak(lambda: losses.append(ours(torch.randn(8, 256))))
    backward(losses[0])
    assert peak < weights / 2, (peak, weights)


SCENARIOS = {
    "fsdp1": lambda: check(fsdp1, 1.0),
    "fsdp1_with_room": lambda: check(functools.partial(fsdp1, use_orig_params=True), 2.0),
    "zero2": lambda: check(functools.partial(zero, stage=2), 1.0),
    "zero3": lambda: check(functools.partial(zero, stage=3), 1.0),
    "zero3_frees": zero3_frees_the_weights_between_the_passes,
}

if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=3))
    for name in sys.argv[1:]:
        torch.compiler.reset()
        gc.collect()
        gc.freeze()  # Or each measured step would first walk all that is loaded.
        torch.manual_seed(0)
        figures = SCENARIOS[name]()
        if dist.get_rank() == 0:
            print("passed", name, figures, flush=True)
    dist.destroy_process_group()
