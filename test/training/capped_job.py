"""Trains with the process's memory capped: `capped_job.py stock` runs out, `capped_job.py auto` does not."""

import re
import resource
import sys
from pathlib import Path

import torch
from training_kit import EXACT, Block, Stack, rows

import ac_compile

ROOM = 400 * 2**20


def main(setting):
    torch.set_num_threads(1)
    model, batch = Stack(depth=32), rows(count=16_384)  # 550 MiB of activations.
    if setting == "stock":
        for block in model.blocks:
            block.compile(backend="aot_eager")
    else:
        ac_compile.compile(model, "auto", blocks=Block, **EXACT)
    optimizer = torch.optim.AdamW(model.parameters())
    in_use = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + ROOM, in_use + ROOM))
    for _ in range(3):
        with ac_compile.record_plans() as plans:
            model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    print("finished with a budget of", plans[0].budget if plans else None)


if __name__ == "__main__":
    main(sys.argv[1])
