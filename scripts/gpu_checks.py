"""What `gpu_report.py` checks. Each function has a process to itself, and returns figures or raises."""

from __future__ import annotations

import gc
import re
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import models
import torch
from torch import Tensor, nn
from torch import distributed as dist

import ac_compile
from ac_compile.offload import HostPool
from ac_compile.offload.links import Piece
from ac_compile.testing import measure_peak

Figures = dict[str, Any]
MIB = 2**20
CAP, BUDGET = 0.7, 0.4
"""Of eager's peak. The gap is for fragmentation and for compiling."""


@dataclass(frozen=True)
class Setting:
    device: str
    compiler: str

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"

    def seconds(self, step: Callable[[], object]) -> float:
        start = time.perf_counter()
        step()
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start


class Job:
    """One of the benchmark's models with its batch, on the device."""

    def __init__(self, workload: models.Workload, setting: Setting, on_gpu: int = 16) -> None:
        """A GPU gets `on_gpu` copies of the batch."""
        self.model, copies = workload.model.to(setting.device), on_gpu if setting.is_gpu else 1
        self.batch = [torch.cat([each] * copies).to(setting.device) for each in workload.args]

    def step(self, run: Callable[..., Tensor]) -> list[Tensor]:
        run(*self.batch).backward()
        gradients = [parameter.grad for parameter in self.model.parameters()]
        self.model.zero_grad()
        return gradients

    def compared(self, run: Callable[..., Tensor], expected: list[Tensor]) -> Figures:
        """Three steps must each give these gradients, and the last must keep to its budget."""
        errors = []
        for _ in range(3):
            with ac_compile.record_plans() as plans:
                pairs = zip(self.step(run), expected, strict=True)
            errors += [((found - wanted).norm() / wanted.norm()).item() for found, wanted in pairs]
        assert all(error < 1e-2 for error in errors), f"a gradient is off by {max(errors):.1e} of its norm"
        return within(plans[0], measure_peak(self.step, run)) | {
            "gradient error": float(f"{max(errors):.1e}")
        }


def within(plan: ac_compile.Plan, peak: int) -> Figures:
    assert peak <= plan.budget, f"the step took {peak} bytes of a budget of {plan.budget}"
    return {"budget MiB": round(plan.budget / MIB, 1), "measured MiB": round(peak / MIB, 1)}


def under_a_cap(setting: Setting, is_auto: bool) -> Figures:
    """The cap is enforced from the first step on, so compiling and tuning have to fit under it too."""
    job = Job(models.llama(layers=2, batch=64), setting, on_gpu=8)
    expected, usual = job.step(job.model), measure_peak(job.step, job.model)
    torch.compile(torch.sin, backend=setting.compiler)(expected[0])  # Loads the compiler.
    _cap(int(CAP * usual), setting)
    try:
        job.step(job.model)
    except RuntimeError as error:
        assert "memory" in str(error), error
    else:
        raise AssertionError("eager fits under the cap, so the cap shows nothing")
    job.model.zero_grad()
    gc.collect()
    budget = "auto" if is_auto else int(BUDGET * usual)
    figures = job.compared(ac_compile.compile(job.model, budget, compiler=setting.compiler), expected)
    return {"cap MiB": round(CAP * usual / MIB)} | figures


def _cap(room: int, setting: Setting) -> None:
    if setting.is_gpu:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1]
        )
    else:
        in_use = 1024 * int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + room, in_use + room))


def of_a_function(setting: Setting) -> Figures:
    """Two forwards, with the loss outside the model."""
    job = Job(models.llama(layers=1, batch=4), setting)

    def preference(inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.softplus(job.model(inputs, labels) - job.model(labels, inputs))

    budget = measure_peak(job.step, preference) // 2
    return job.compared(
        ac_compile.compile(preference, budget, compiler=setting.compiler), job.step(preference)
    )


def offloaded(setting: Setting) -> Figures:
    """The blocks are wide, so that copies hide behind their products. The link is then timed alone."""
    width, tokens = (2048, 2048) if setting.is_gpu else (256, 4096)
    blocks = (
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(6)
    )
    model = models.Predictor(nn.Embedding(models.CLASSES, width), blocks, nn.Linear(width, models.CLASSES))
    job = Job(model.on(*models.next_token_batch(models.CLASSES, 1, tokens)), setting)
    expected, budget = job.step(job.model), measure_peak(job.step, job.model) // 2
    run = ac_compile.compile(job.model, budget, compiler=setting.compiler, offload="8GiB", tiling=False)
    figures, summary = job.compared(run, expected), ac_compile.summary(run)
    assert summary.offloaded, "nothing was offloaded"
    nbytes = (1024 if setting.is_gpu else 16) * MIB
    storage = torch.empty(nbytes, dtype=torch.uint8, device=setting.device).untyped_storage()
    pool = HostPool(64 * 1024 * MIB, storage.device)
    pieces = [
        Piece(storage, at * pool.host.page, page, 0, pool.host.page)
        for at, page in enumerate(pool.take(nbytes))
    ]
    for name, to_host in (("to the host", True), ("back", False)):
        seconds = min(setting.seconds(lambda way=to_host: pool.link.copy(pieces, way)()) for _ in range(3))
        figures[f"GB/s {name}"] = round(nbytes / seconds / 1e9, 1)
    return figures | {"GB/s planned for": pool.host.speed / 1e9, "host MiB": round(summary.host / MIB)}


def on_one_rank(setting: Setting) -> Figures:
    job = Job(models.llama(layers=1, batch=4), setting)
    expected, budget = job.step(job.model), measure_peak(job.step, job.model) // 2
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(
            "nccl" if setting.is_gpu else "gloo", f"file://{folder}/store", world_size=1, rank=0
        )
        try:
            model = ac_compile.compile(job.model, budget, compiler=setting.compiler)
            return job.compared(nn.parallel.DistributedDataParallel(model), expected)
        finally:
            dist.destroy_process_group()


def against_the_allocator(setting: Setting, name: str) -> Figures:
    small = {"llama": {"layers": 1}, "gpt2": {"layers": 1}, "resnet": {"depths": (1, 1)}, "unet": {}}[name]
    job = Job(models.MODELS[name](**small, batch=8), setting, on_gpu=32)
    run = torch.compile(
        job.model, backend=ac_compile.backend("60%", compiler=setting.compiler), fullgraph=True
    )
    with ac_compile.record_plans() as plans:
        wait = setting.seconds(lambda: job.step(run))
    (plan,), peak = plans, measure_peak(job.step, run)
    assert peak <= plan.peak, f"the step took {peak} bytes, and Plan.peak is {plan.peak}"
    explained = ac_compile.explain(job.model, job.batch, budget=plan.budget).peak
    ratios = {"Plan.peak over it": round(plan.peak / peak, 3), "explain over it": round(explained / peak, 3)}
    return within(plan, peak) | ratios | {"wait s": round(wait)}
