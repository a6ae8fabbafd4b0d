"""Two processes train for a few steps under DDP and fully_shard, with and without checkpointing."""

import datetime
import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from eager_checks import Watch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ac_compile import allow_mutation_on_saved_tensors, checkpoint_module, recompute
from ac_compile.eager import snapshot


def network():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 8)) for _ in range(3)]
    return nn.Sequential(*blocks)


def train(model):
    """Each step's output, and how many tanh calls were repeats."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    torch.manual_seed(1 + dist.get_rank())
    outputs, repeats = [], 0
    for _ in range(3):
        output = model(torch.randn(4, 8))
        with Watch() as watch:
            output.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach().clone())
        repeats += watch.counts["tanh"]
    return torch.stack(outputs), repeats


def shard(model, mesh):
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def each_block(model, wrap):
    for block in model:
        wrap(block)
    return model


def split_layers(model, mesh):
    return each_block(
        model, lambda b: parallelize_module(b, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()})
    )


def check_collective_runs_once():
    x = torch.ones(3, requires_grad=True)
    with recompute():
        total = x.detach() * 2
        before = (x * (total + 1)).sin()
        dist.all_reduce(total)
        y = (before * (total + 1)).sum()
    with Watch() as watch:
        y.backward()
    assert watch.counts["allreduce_"] == 0
    torch.testing.assert_close(x.grad, 5 * 3 * torch.full((3,), 3.0).cos())


def check_gathered_weights_are_freed(mesh):
    """A seal on them would hold their memory, though FSDP has resized their storage to nothing."""
    layers = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(8)]
    model, outputs = shard(each_block(nn.Sequential(*layers), checkpoint_module), mesh), []
    model(torch.randn(2, 256)).sum().backward()
    with mock.patch.object(snapshot, "Seal", wraps=snapshot.Seal) as seal:
        outputs.append(model(torch.randn(2, 256)))
    assert seal.call_count and all(call.args[0].nbytes() for call in seal.call_args_list)
    outputs[0].sum().backward()


def check_on_rank(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    arrangements = {
        "DDP": lambda wrap: nn.parallel.DistributedDataParallel(each_block(network(), wrap)),
        "checkpointed, then sharded": lambda wrap: shard(each_block(network(), wrap), mesh),
        "sharded, then checkpointed": lambda wrap: each_block(shard(network(), mesh), wrap),
        "sharded blocks inside a region": lambda wrap: wrap(shard(network(), mesh)),
        "tensor parallel": lambda wrap: each_block(split_layers(network(), mesh), wrap),
    }
    for name, arrange in arrangements.items():
        expected, _ = train(arrange(lambda module: module))
        found, repeats = train(arrange(checkpoint_module))
        assert torch.equal(found, expected), name
        assert repeats == 9, name
    expected, _ = train(shard(network(), mesh))
    with allow_mutation_on_saved_tensors():
        assert torch.equal(train(shard(network(), mesh))[0], expected)
    check_collective_runs_once()
    check_gathered_weights_are_freed(mesh)
    dist.barrier()
    # The mesh keeps gloo's threads alive. If one frees a tensor while Python shuts down, the process aborts.
    os._exit(0)


@pytest.mark.assumption
@pytest.mark.slow
def test_training_is_unchanged(tmp_path, monkeypatch):
    if "lo" in dict(socket.if_nameindex()).values():
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_on_rank, args=(tmp_path / "store",), nprocs=2)
