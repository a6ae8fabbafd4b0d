"""All that needs a GPU, in nine minutes and with no network. Writes gpu-report.json and gpu-report.md.

The most valuable checks come first, and both files are written again after each result, so a run that is cut
short still counts. The checks of one stage compile side by side, a process each. Steps are timed one process
at a time.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import gpu_checks as checks
import gpu_timings as timings
import torch
from gpu_checks import Figures, Setting

Row = dict[str, Any]
Checks = dict[str, partial[Figures]]
TESTS = Path(__file__).parent.parent / "test"
STAGE_ENDS = 0.3, 0.8, 0.97
"""Of the time. A stage that ends early leaves the rest to the next."""
FOR_TIMING = 0.08
"""Of the time. This long before a stage ends, those that are ready stop waiting for the others."""
TO_LEAVE = 2
"""Seconds for a process to tidy up after its result."""
PASSED, FAILED, OUT_OF_TIME, READY = "passed", "failed", "out of time", "ready"

BUDGETS_AND_PEAKS: Checks = {
    "compile, in bytes, under a cap": partial(checks.under_a_cap, is_auto=False),
    'compile, "auto", under a cap': partial(checks.under_a_cap, is_auto=True),
    "a function's budget": partial(checks.of_a_function),
    "offload, and the link's speed": partial(checks.offloaded),
    "one rank of DDP": partial(checks.on_one_rank),
    **{
        f"peak of {n}": partial(checks.against_the_allocator, name=n)
        for n in ("llama", "gpt2", "resnet", "unet")
    },
}
TIMES: Checks = {
    'Llama, compile "50%"': partial(timings.one_shape, budget="50%"),
    'Llama, compile "35%"': partial(timings.one_shape, budget="35%"),
    "Llama, torch.compile": partial(timings.one_shape),
    "Llama, torch.compile, 4 micro-batches": partial(timings.one_shape, parts=4),
    "Llama, torch.compile, gradient checkpointing": partial(timings.one_shape, checkpoints=True),
    "Llama, eager, gradient checkpointing": partial(timings.one_shape, checkpoints=True, is_compiled=False),
    "LoRA run, gradient checkpointing": partial(timings.changing_lengths),
    "LoRA run, compile at that peak": partial(timings.changing_lengths, share=1),
    "LoRA run, compile at 4 times that": partial(timings.changing_lengths, share=4),
}


def _child(check: partial[Figures], setting: Setting, pipe: Connection, cores: int) -> None:
    os.setsid()  # So that the compiler's workers can be stopped with it.
    torch._inductor.config.compile_threads = cores
    torch.set_num_threads(1)
    torch.manual_seed(0)

    def until_alone() -> None:
        pipe.send(READY)
        pipe.recv()

    try:
        row = {"state": PASSED} | check(setting, *[until_alone] * (check.func.__module__ == timings.__name__))
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        row = {"state": FAILED, "error": cause, "traceback": traceback.format_exc()}
    pipe.send(row)


def _stop(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def side_by_side(jobs: Checks, setting: Setting, patience: float, deadline: float) -> Iterator[Row]:
    """Those that are neither done nor ready to be timed by `patience` are stopped. By `deadline`, all are."""
    # Importing takes most of a small run, but a process that has touched CUDA cannot be forked.
    context = multiprocessing.get_context("spawn" if setting.is_gpu else "forkserver")
    context.set_forkserver_preload(
        ["torch._inductor.compile_fx", "transformers.modeling_utils", "ac_compile"]
    )
    cores = max((os.cpu_count() or 1) // len(jobs), 1)
    running: dict[Any, tuple[str, Any]] = {}
    waiting, started = [], set()

    def end(pipe: Any, row: Row) -> Row:
        name, process = running.pop(pipe)
        process.join(TO_LEAVE if row.get("state") == PASSED else 0)
        _stop(process.pid)
        process.kill()
        process.join()
        return {"check": name} | row

    try:
        for name, check in jobs.items():
            ours, theirs = context.Pipe()
            running[ours] = name, context.Process(target=_child, args=(check, setting, theirs, cores))
            running[ours][1].start()
            theirs.close()
        while running:
            for pipe in wait(list(running), timeout=0.2):
                try:
                    message = pipe.recv()
                except EOFError:
                    message = {"state": FAILED, "error": "its process died"}
                if message == READY:
                    waiting.append(pipe)
                else:
                    yield end(pipe, message)
            for pipe in list(running):
                if time.monotonic() > (deadline if pipe in waiting else patience):
                    yield end(pipe, {"state": OUT_OF_TIME})
            waiting = [pipe for pipe in waiting if pipe in running]
            if waiting and len(waiting) == len(running) and waiting[0] not in started:
                started.add(waiting[0])
                waiting[0].send(None)
    finally:
        for pipe in list(running):
            end(pipe, {})


def tests(setting: Setting, deadline: float) -> Iterator[Row]:
    """One row, again with each test that ends."""
    # The folder cuda has the stand-ins for a GPU. The manual's tests need more packages.
    files = ["--ignore=cuda", "--ignore=test_docs.py", "."] if setting.is_gpu else ["joint/test_regions.py"]
    workers = max((os.cpu_count() or 1) - 4, 0)
    command = [sys.executable, "-m", "pytest", "-v", "--color=no", "-k", setting.device, *files]
    run = subprocess.Popen(
        [*command, f"-n{workers if setting.is_gpu else 0}"],
        cwd=TESTS,
        env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    (timer := threading.Timer(deadline - time.monotonic(), _stop, [run.pid])).start()
    names: dict[str, list[str]] = {PASSED: [], FAILED: []}
    output = []

    def row(state: str) -> Row:
        counts = {state: len(each) for state, each in names.items()}
        return {"check": "tests", "state": FAILED if names[FAILED] else state} | counts | {"tests": names}

    try:
        for line in run.stdout or ():
            output.append(line)
            # Only a test's own line has the share that is done.
            if "%]" in line and (found := re.search(r"\b(PASSED|FAILED|ERROR)\b", line)):
                names[PASSED if found[1] == "PASSED" else FAILED] += re.findall(r"\S+::\S+", line)
                yield row(OUT_OF_TIME)
        state = {0: PASSED, -signal.SIGKILL: OUT_OF_TIME}.get(run.wait(), FAILED)
        yield row(state) | ({"traceback": "".join(output[-300:])} if state == FAILED else {})
    finally:
        timer.cancel()
        _stop(run.pid)


def machine(setting: Setting) -> dict[str, str]:
    found = {"device": torch.cuda.get_device_name() if setting.is_gpu else f"{platform.machine()} CPU"}
    found |= {"compiler": setting.compiler, "python": platform.python_version(), "torch": torch.__version__}
    return found | {name: metadata.version(name) for name in ("transformers", "ac_compile")}


def table(about: dict[str, str], rows: list[Row]) -> str:
    lines = [", ".join(f"{name} {value}" for name, value in about.items()), "", "| check | state | figures |"]
    lines.append("|---|---|---|")
    for row in rows:
        shown = (item for item in row.items() if item[0] not in ("check", "state", "traceback", "tests"))
        figures = ", ".join(f"{name} {value}" for name, value in shown).replace("|", "\\|")
        lines.append(f"| {row['check']} | {row['state']} | {figures} |")
    return "\n".join(lines) + "\n"


def results(names: list[str], setting: Setting, seconds: float) -> Iterator[Row]:
    first, second, last = (time.monotonic() + share * seconds for share in STAGE_ENDS)
    stages = (BUDGETS_AND_PEAKS, first, first), (TIMES, second - FOR_TIMING * seconds, second)
    for stage, patience, deadline in stages:
        if jobs := {name: check for name, check in stage.items() if name in names}:
            yield from side_by_side(jobs, setting, patience, deadline)
    if "tests" in names:
        yield from tests(setting, last)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs it at a small size"
    )
    parser.add_argument(
        "--compiler", choices=["inductor", "aot_eager"], help="by default, aot_eager on the CPU"
    )
    parser.add_argument("--minutes", type=float, help="by default 8.5 on a GPU, and 30 on the CPU")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the two files")
    every_check = [*BUDGETS_AND_PEAKS, *TIMES, "tests"]
    parser.add_argument(
        "--only", nargs="+", choices=every_check, default=every_check, metavar="CHECK", help="as in the table"
    )
    options = parser.parse_args()
    if (is_gpu := options.device == "cuda") and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} sees no GPU. To try the report without one, pass --device cpu."
        )
    if options.minutes is not None and not 0 < options.minutes < 1e4:
        parser.error(
            f"--minutes {options.minutes} is no time to run in. Give a positive number, such as 8.5."
        )
    setting = Setting(options.device, options.compiler or ("inductor" if is_gpu else "aot_eager"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the checks' processes are stopped too.
    options.out.mkdir(parents=True, exist_ok=True)
    about, rows = machine(setting), {name: {"check": name, "state": "not reached"} for name in options.only}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        # Waits are those of an empty cache. glibc's setting lets a cap on the CPU count only what is in use.
        os.environ |= {
            "TORCHINDUCTOR_CACHE_DIR": cache,
            "MALLOC_MMAP_THRESHOLD_": "131072",
            "AC_COMPILE_PROGRESS": "0",
        }
        for row in results(options.only, setting, 60 * (options.minutes or (8.5 if is_gpu else 30))):
            rows[row["check"]] = row
            data = about | {"results": list(rows.values())}
            (options.out / "gpu-report.json").write_text(json.dumps(data, indent=1) + "\n")
            (options.out / "gpu-report.md").write_text(text := table(about, data["results"]))
            if row["check"] != "tests":
                print(f"{row['check']}: {row['state']}", file=sys.stderr, flush=True)
    print(text)
    return any(row["state"] != PASSED for row in rows.values())


if __name__ == "__main__":
    raise SystemExit(main())
