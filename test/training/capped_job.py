"""Trains a model under a limit on the process's data that the kernel enforces, with and without "auto"."""

import gc
import os
import re
import resource
import sys
from pathlib import Path

ROOM = 200 * 2**20
# glibc reads its setting as a process starts. A GPU's driver would map more than the room.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "131072", "CUDA_VISIBLE_DEVICES": ""}
if any(os.environ.get(name) != value for name, value in ENVIRONMENT.items()):
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ENVIRONMENT)

import torch  # noqa: E402
from training_kit import EXACT, Block, Stack, rows  # noqa: E402

import ac_compile  # noqa: E402


def with_stock(model):
    for block in model.blocks:
        block.compile(backend="aot_eager")


def with_auto(model):
    ac_compile.compile(model, "auto", blocks=Block, **EXACT)


def job(prepare):
    model, batch = Stack(depth=32), rows(count=8192).requires_grad_()  # 272 MiB of activations.
    prepare(model)
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        for _ in range(3):
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        return "ran out of memory"
    return "finished"


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.compile(torch.sin, backend="aot_eager")(rows().requires_grad_())  # Loads the compiler.
    in_use = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + ROOM, in_use + ROOM))
    for name, prepare in (("torch.compile", with_stock), ("auto", with_auto)):
        print(f"{name}: {job(prepare)}", flush=True)
        gc.collect()
