"""Wrote cc8aca1.pt and cc8aca1.json, when run with that release installed: python store.py STEM"""

import sys

import torch
from torch import nn

import ac_compile


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)) for _ in range(3)))


def batch():
    return torch.linspace(-1, 1, 1024).view(256, 4)


if __name__ == "__main__":
    checkpointed = network()
    for block, policy in zip(checkpointed, (None, ["addmm"], []), strict=True):
        ac_compile.checkpoint_module(block, policy)
    checkpointed[2].forward.enabled = False
    with ac_compile.record_plans() as plans:
        torch.compile(network(), backend=ac_compile.backend("min", compiler="aot_eager"))(batch())
    stored = {"checkpointed": checkpointed, "plan": plans[0], "text": str(plans[0])}
    torch.save(stored, f"{sys.argv[1]}.pt")
    ac_compile.explain(network()[0][0], batch(), budget="1MiB", device="h100").to_json(f"{sys.argv[1]}.json")
