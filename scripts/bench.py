"""Step time against measured peak: ac_compile beside its peers, at each of their best peaks.

Writes docs/figures/DEVICE-COMPILER.json, from which scripts/figures.py draws the picture and the table.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import multiprocessing
import os
import platform
import re
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from models import MODELS
from peers import PEERS, peers_for

import ac_compile
from ac_compile.testing import measure_peak
from ac_compile.testing.steps import fresh_caller

FIGURES = Path(__file__).parent.parent / "docs" / "figures"
GPU_BATCH_FACTOR = 16  # The CPU's batches would leave a GPU waiting for Python.
ROUNDS = {"cpu": 5, "cuda": 15}
NEVER_TRIM, NEVER_MAP = (-1, -1), (-4, 0)  # M_TRIM_THRESHOLD and M_MMAP_MAX, in malloc.h.
RIVALS = ["every block", "fused loss", "4 micro-batches"]


@dataclass
class Entry:
    step: Callable[[], list[torch.Tensor]]
    """One seeded step, returning its loss and gradients."""
    row: dict[str, Any]


def prepare(model: str, options: argparse.Namespace, backend: Any, peer: str = "default") -> Entry:
    torch.manual_seed(0)
    workload = MODELS[model]()
    module, patches = workload.model.to(options.device), PEERS[peer].apply(workload, model)
    factor = GPU_BATCH_FACTOR if options.device == "cuda" else 1
    args = [torch.cat([arg] * factor).to(options.device) for arg in workload.args]
    run = torch.compile(fresh_caller(module), backend=backend, fullgraph=True, dynamic=False)
    run = run if PEERS[peer].is_compiled else module
    count = PEERS[peer].parts(len(workload.args[0]))
    parts = list(zip(*([part.clone() for part in arg.chunk(count)] for arg in args), strict=True))

    def backward(part: tuple[torch.Tensor, ...]) -> torch.Tensor:
        # A quotient is a tensor outside the graph, and so outside our budget.
        loss = run(*part) / count if count > 1 else run(*part)
        loss.backward()
        return loss.detach()

    def step() -> list[torch.Tensor]:
        torch.manual_seed(1)
        results = [sum(map(backward, parts)), *(parameter.grad for parameter in module.parameters())]
        module.zero_grad(set_to_none=True)
        return results

    start = time.perf_counter()
    with (
        torch._functorch.config.patch(patches.get("functorch", {})),
        torch._inductor.config.patch(patches.get("inductor", {})),
        ac_compile.record_plans() as plans,
    ):
        step()
    row = {"compile_seconds": round(time.perf_counter() - start, 1), "peak": measure_peak(step)}
    draws = any(isinstance(layer, torch.nn.Dropout) and layer.p for layer in module.modules())
    row["draws_otherwise"] = draws and (count > 1 or not PEERS[peer].is_compiled)
    for plan in plans:
        row |= {"budget": plan.budget, "planned": plan.peak, "solve_seconds": round(plan.solve_seconds, 1)}
    return Entry(step, row)


def is_right(found: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    floor = 1e-5 * max(
        tensor.norm() for tensor in expected[1:]
    )  # For gradients that are zero but for rounding.
    return all((a - b).norm() <= 1e-2 * b.norm() + floor for a, b in zip(found, expected, strict=True))


def time_in_turns(entries: list[Entry], device: str, rounds: int) -> None:
    """Keeps each step's fastest time. They alternate, so that noise hits them alike."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    for turn in range(rounds):
        for entry in entries[:: -1 if turn % 2 else 1]:
            synchronize()
            start = time.perf_counter()
            entry.step()
            synchronize()
            entry.row["seconds"] = min(entry.row.get("seconds", 1e9), time.perf_counter() - start)


def keep_freed_pages() -> None:
    """As a GPU's allocator does. glibc would hand them back, and page faults favour any lower peak."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in NEVER_TRIM, NEVER_MAP:
            ctypes.CDLL(None).mallopt(option, value)


def bench(
    model: str, options: argparse.Namespace, quiet: Callable[[], AbstractContextManager]
) -> list[dict[str, Any]]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    keep_freed_pages()
    entries: dict[str, Entry] = {}
    failures = []

    def add(name: str, backend: Any, peer: str = "default", **more: Any) -> None:
        try:
            entry = entries[name] = prepare(model, options, backend, peer)
        except Exception as error:
            failures.append({"model": model, "name": name, "error": type(error).__name__, **more})
            print(f"{model}: {name} failed: {error}"[:600], file=sys.stderr, flush=True)
            return
        entry.row |= {
            "model": model,
            "name": name,
            "right": entry.row["draws_otherwise"] or is_right(entry.step(), entries["default"].step()),
            **more,
        }
        print(
            f"{model}: {name}, {entry.row['peak'] / 2**20:.0f} MiB in {entry.row['compile_seconds']} s",
            flush=True,
        )
        torch.cuda.empty_cache()

    for peer in peers_for(model, options.compiler):
        add(peer, options.compiler, peer)
    peaks = {name: entry.row["peak"] for name, entry in entries.items() if entry.row["right"]}
    ours = partial(ac_compile.backend, compiler=options.compiler)
    add("no budget", ours(), ours=True)
    # The lowest peer, and those that people reach for first.
    for rival in dict.fromkeys([min(peaks, key=peaks.__getitem__), *options.rivals]):
        if rival in peaks:
            add(f"at the peak of {rival}", ours(peaks[rival]), ours=True, rival=rival)
    add("min", ours("min"), ours=True)
    entries["again"] = Entry(entries["default"].step, {"model": model, "name": "default, timed again"})
    with quiet():
        time_in_turns(list(entries.values()), options.device, options.rounds or ROUNDS[options.device])
        torch.cuda.empty_cache()
    return [entry.row for entry in entries.values()] + failures


def _quiet(barrier: Any, lock: Any) -> AbstractContextManager:
    """With several jobs: waits until all have compiled, then lets one time its steps at once."""
    barrier.wait()
    return lock


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"one thread of {found[1] if found else platform.processor()}"


def save(rows: list[dict[str, Any]], options: argparse.Namespace) -> None:
    """Replaces one model's rows. Other models' stay, if they are from the same set-up."""
    path = options.out / f"{options.device}-{options.compiler}.json"
    setup = {"hardware": hardware(options.device), "torch": torch.__version__, "compiler": options.compiler}
    old = json.loads(path.read_text()) if path.exists() else {}
    kept = old.pop("rows", [])
    rows = [row for row in kept if old == setup and row["model"] != rows[0]["model"]] + rows
    rows.sort(key=lambda row: list(MODELS).index(row["model"]))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(setup | {"rows": rows}, indent=1) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rivals", nargs="+", choices=list(PEERS), default=RIVALS)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--compiler", choices=["inductor", "aot_eager"], default="inductor")
    parser.add_argument(
        "--parallel", action="store_true", help="compile the models side by side, a process each"
    )
    parser.add_argument("--rounds", type=int, help="how often to time each step; raise it on a noisy machine")
    parser.add_argument("--out", type=Path, default=FIGURES)
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    jobs = len(options.models) if options.parallel else 1
    with (
        TemporaryDirectory() as cache,
        context.Manager() as manager,
        ProcessPoolExecutor(jobs, context) as pool,
    ):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # Or an earlier run would shorten some compilations.
        quiet = partial(_quiet, manager.Barrier(jobs), manager.Lock())
        rows = []
        for found in pool.map(partial(bench, options=options, quiet=quiet), options.models):
            save(found, options)
            rows += found
    ours = [row for row in rows if row.get("ours")]
    return any(
        "error" in row or not row["right"] or row["peak"] > (row["budget"] or row["peak"]) for row in ours
    )


if __name__ == "__main__":
    raise SystemExit(main())
