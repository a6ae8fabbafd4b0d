"""Run by torchrun on two ranks. The arguments are a compiler, then scenarios that check themselves."""

import copy
import datetime
import gc
import importlib
import json
import sys
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from training_kit import Block, Stack, rows, train

import ac_compile
from ac_compile.cost import allocations
from ac_compile.eager._torch.tensors import plain_parts
from ac_compile.segments import sections
from ac_compile.training import free_memory, ranks

COMPILER, *SCENARIOS = sys.argv[1:]
SETTINGS = {"compiler": COMPILER, "tiling": False}


def whole(gradients):
    return [gradient.full_tensor() if isinstance(gradient, DTensor) else gradient for gradient in gradients]


def least_peak(model, step):
    """Releases on gloo's threads go unseen, so `measure_peak` is an upper bound. This is a lower one."""
    heights = list(accumulate(allocations(step)["cpu"]))
    gradients = (part for p in model.parameters() for part in plain_parts(p.grad))
    return max(heights) - max(heights[-1] - sum(part.nbytes for part in gradients), 0)


@contextmanager
def reducing_in_a_spare_buffer():
    """gloo's threads then never hold an activation, whose release would go unseen."""
    spare = torch.empty(2**16)

    def all_reduce_(tensor, op, group):
        assert op == "sum"
        staged = spare[: tensor.numel()].view(tensor.shape).copy_(tensor)
        dist.all_reduce(staged)
        return tensor.copy_(staged)

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_reduce_", all_reduce_, "CPU")
        library.impl("all_reduce", lambda tensor, *rest: all_reduce_(tensor.clone(), *rest), "CPU")
        yield


def check(model, spread, counts, share=0.5, **options):
    """`counts` has each step's rows on each rank. `spread(model, prepare)` parallelizes and compiles."""
    steps = [[rows(count=count) for count in step] for step in counts]
    own = [(step[dist.get_rank() % len(step)],) for step in steps]
    by_rank = [train(copy.deepcopy(model), [(x,) for x in inputs])[1] for inputs in zip(*steps, strict=True)]
    expected = [
        [sum(each) / len(each) for each in zip(*step, strict=True)] for step in zip(*by_rank, strict=True)
    ]
    plain = spread(copy.deepcopy(model), lambda module: module)
    usual = max(train(plain, own, measure=partial(least_peak, plain))[0])
    budget = int(share * usual)
    peaks, found = train(
        spread(model, lambda module: ac_compile.compile(module, budget, **SETTINGS | options)), own
    )
    assert max(peaks) <= budget, (peaks, budget)
    torch.testing.assert_close(list(map(whole, found)), expected, atol=1e-5, rtol=1e-4)
    return {"usual": usual, "budget": budget, "peaks": peaks}


def sharded(model, prepare):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return prepare(model)


def overlapping(model, share=0.5, **settings):
    """With two buckets or more. The first is reduced while the first block's gradients are still to come."""
    early = []

    def spread(model, prepare):
        def reduce(state, bucket):
            early.append(model.blocks[0].up.weight.grad is None)
            return allreduce_hook(state, bucket)

        early.clear()
        wrapped = DistributedDataParallel(prepare(model), bucket_cap_mb=0.016, **settings)
        wrapped.register_comm_hook(None, reduce)
        return wrapped

    # Dynamo refuses a bucket smaller than DDP's first.
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 16_000), ac_compile.record_plans() as plans:
        figures = check(model, spread, [(1024, 768)] * 3, share)
    assert any(early)
    return figures, plans


def ddp():
    figures, plans = overlapping(Stack(depth=4))
    assert len(plans) > 2
    return figures


def deep_ddp():
    """It runs as sections, and so can drop its blocks' outputs."""
    with mock.patch.object(sections, "LEAST_SHARED", 40):
        # So DDP keeps its first buckets. Their release would go unseen, and the new ones would be counted.
        overlapping(Stack(depth=12), find_unused_parameters=True)
        figures, plans = overlapping(Stack(depth=40), 0.07, find_unused_parameters=True)
    assert any("outputs are held at a time" in note for note in plans[-1].notes)
    return figures


def fsdp():
    """The ranks meet new lengths at different steps."""
    return check(Stack(), sharded, [(1024, 900), (1024, 1024), (1024, 1024)])


def offloaded():
    """Below what the blocks' inputs alone take."""

    def spread(model, prepare):
        return DistributedDataParallel(prepare(model), find_unused_parameters=True)

    options = {"offload": "64MiB", "share": 0.07}
    with ac_compile.record_plans() as plans:
        check(Stack(depth=30), sharded, [(1024, 900), (1024, 1024)], **options)
        figures = check(Stack(depth=30), spread, [(1024, 768)] * 2, **options)
    assert all(any("on the host" in note for note in plan.notes) for plan in plans)
    return figures


class Stepping(nn.Module):
    """Calls a function that closes over the model, as a trainer's `compute_loss` does."""

    def __init__(self, model, prepare):
        super().__init__()
        self.model, self.forward = model, prepare(lambda x: model(x) * 1.0)


def function_over_ddp():
    return check(
        Stack(depth=3), lambda m, prepare: Stepping(DistributedDataParallel(m), prepare), [(1024, 900)] * 2
    )


class Penalized(Stack):
    def forward(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(energy := super().forward(x), x, create_graph=True)
        return energy + 1000 * slope.square().sum()


def gradient_in_the_loss():
    def spread(model, prepare):
        return DistributedDataParallel(prepare(model), bucket_cap_mb=0.016)

    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 16_000):
        return check(Penalized(depth=3), spread, [(1024, 900)] * 2)


class PenalizedOutside(nn.Module):
    """The function takes the gradient of what DDP returns."""

    def __init__(self, model, prepare):
        def loss_of(x):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(energy := model(x), x, create_graph=True)
            return energy + 1000 * slope.square().sum()

        super().__init__()
        self.model, self.forward = model, prepare(loss_of)


def gradient_through_ddp():
    def spread(model, prepare):
        model.__class__ = Stack
        return PenalizedOutside(DistributedDataParallel(model), prepare)

    return check(Penalized(depth=3), spread, [(1024, 900)] * 2)


def function_over_fsdp():
    return check(Stack(), lambda m, prepare: Stepping(sharded(m, lambda same: same), prepare), [(1024,)] * 2)


def fsdp_with_large_weights():
    """Gathered weights and whole gradients are most of this peak, and the floor has to cover them."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(4)))
    model.__dict__["blocks"] = list(model)
    sharded(model, lambda module: module)
    batches = [(torch.randn(8, 256),)] * 3
    with pytest.raises(ac_compile.BudgetError) as refusal:
        ac_compile.compile(model, 1000, blocks=list(model), **SETTINGS)(*batches[0])
    floor = refusal.value.floor
    runs = [
        train(ac_compile.compile(model, floor, blocks=list(model), **SETTINGS), batches, torch.sum)[0]
        for _ in range(3)
    ]
    # A layer that gloo's thread releases goes unseen. Each reading is an upper bound, and so is the least.
    peaks = list(map(min, *runs))
    assert floor / 3 < max(peaks) <= floor, (peaks, floor)
    return {"budget": floor, "peaks": peaks}


def tensor_parallel():
    def spread(model, prepare):
        mesh = init_device_mesh("cpu", (2,))
        for block in model.blocks:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return prepare(model)

    # The ranks get different budgets, and so different plans.
    with reducing_in_a_spare_buffer():
        return check(Stack(depth=4), spread, [(1024,)] * 2, share=0.5 - 0.05 * dist.get_rank(), blocks=Block)


def one_rank_is_short():
    """Rank 1's memory runs out after a good step. Both ranks raise, and both can go on."""
    model = DistributedDataParallel(ac_compile.compile(Stack(depth=1), "auto", **SETTINGS))
    for free in (10**9, 10**4 if dist.get_rank() else 10**9):
        with mock.patch.object(free_memory, "free_bytes", return_value=free):
            try:
                model(rows()).backward()
                floor = None
            except ac_compile.BudgetError as error:
                floor = error.floor
    floors = [None, None]
    dist.all_gather_object(floors, floor)
    assert floors[0] == floors[1] > 10**4
    return {}


def uneven_micro_batches():
    def gradients(model):
        for _ in range(2):
            model.zero_grad()
            with model.no_sync():
                for _ in range(1 + 2 * dist.get_rank()):
                    model(x).backward()
            model(x).backward()
        return [parameter.grad for parameter in model.parameters()]

    plain, x = Stack(depth=1), rows(count=8) + dist.get_rank()
    ours = ac_compile.compile(copy.deepcopy(plain), "1GiB", **SETTINGS)
    torch.testing.assert_close(*(gradients(DistributedDataParallel(each)) for each in (ours, plain)))
    return {}


def group_for_gpus_only():
    """As one of NCCL's alone, it refuses a CPU's tensors."""
    group = dist.new_group(backend="cuda:gloo")
    assert ranks.shared_verdict([group], None) is None
    own = ac_compile.BudgetError("short", 77) if dist.get_rank() else None
    assert ranks.shared_verdict([group], own).floor == 77
    return {}


def example():
    with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "examples"), *sys.path]):
        main = importlib.import_module("fsdp2").main
    losses = main(["--compiler", COMPILER, "--steps", "2", "--budget", "100%"])
    assert losses[1] < losses[0]
    return {}


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=3))
    for name in SCENARIOS:
        torch.compiler.reset()
        gc.collect()
        gc.freeze()  # Or each measured step would first walk all that is loaded.
        torch.manual_seed(0)
        figures = globals()[name]()
        if dist.get_rank() == 0:
            print("passed", name, json.dumps(figures), flush=True)
    dist.destroy_process_group()
