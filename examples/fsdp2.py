"""FSDP2 under one budget for each rank: torchrun --nproc-per-node 2 examples/fsdp2.py [--budget 50%]"""

import argparse
import os

import torch
from plain_loop import Block
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ac_compile


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="50%")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args(argv)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = nn.Sequential(*(Block(32) for _ in range(12)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    ac_compile.compile(model, options.budget, blocks=Block, compiler=options.compiler)

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    inputs, losses = torch.randn(2048, 32, device=device), []
    for step in range(options.steps):
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("nccl" if has_gpus else "gloo")
    main()
    dist.destroy_process_group()
