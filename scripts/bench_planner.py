"""The planner on its own: how long it takes, how steadily, and how close to the optimum it comes."""

from __future__ import annotations

import argparse
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from models import llama
from torch import fx

from ac_compile.graph import LOWEST, UNBUDGETED, Limits, compile_eagerly
from ac_compile.graph.frontiers import Frontiers
from ac_compile.lift import Target
from ac_compile.planner import Planner, Problem

sys.path.insert(0, str(Path(__file__).parent.parent / "test" / "planner"))
from problems import fewest_chain_steps, optimal_seconds, random_step, uniform_chain


class Captured(BaseException):
    """Stops the compile, past Dynamo's handlers, once the joint graph has been planned."""


def time_planning(layers: int) -> Problem:
    """Prints the time for a Llama's joint graph, and returns its Problem."""
    problems = []

    def partition(joint: fx.GraphModule, _: object, *, num_fwd_outputs: int, **context: object) -> None:
        count = sum(node.op == "call_function" for node in joint.graph.nodes)
        for budget, tiling in (("40%", False), ("40%", True), ("min", False)):
            start = time.process_time()
            frontiers = Frontiers(joint, num_fwd_outputs, Target(is_exact=True), tiling)
            frontier = frontiers.at(frontiers.call)
            pick = frontier.within(
                LOWEST if budget == "min" else Limits(int(0.4 * frontier.within(UNBUDGETED).schedule.peak))
            )
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            seconds = time.process_time() - start
            print(f"| {layers} | {count} | {budget} | {tiling} | {seconds:.1f} | {memory:.2f} |", flush=True)
            problems.append(pick.lifted.problem)
        raise Captured

    workload = llama(layers)
    torch.compiler.reset()
    with suppress(Captured):
        torch.compile(workload.model, backend=lambda gm, x: compile_eagerly(gm, x, partition))(*workload.args)
    return problems[0]


def report_sweep(problem: Problem) -> None:
    planner = Planner(problem)
    budgets = np.linspace(planner.lowest.peak, planner.fastest.peak, 20).astype(int).tolist()
    times = np.array([planner.within(budget).seconds for budget in budgets])
    worst = (times / np.minimum.accumulate(times)).max() - 1
    print(f"\nOver 20 budgets, more memory was at worst {worst:.2%} slower.")


def report_optimum() -> None:
    ratios = []
    for seed in range(12):
        planner = Planner(random_step(seed, layers=10))
        for budget in range(planner.bound, planner.plain.peak, 4):
            if (best := optimal_seconds(planner.problem, budget)) is not None:
                found = planner.within(budget)
                ratios.append(found.seconds / best if found.peak <= budget else float("inf"))
    print(f"Against HiGHS on {len(ratios)} small problems: at worst {max(ratios) - 1:.2%} slower.")
    for length in (10, 20, 30):
        planner = Planner(uniform_chain(length))
        extra = [planner.within(s).seconds / fewest_chain_steps(length, s) - 1 for s in range(1, length + 1)]
        print(f"Chain of {length}: optimal at {extra.count(0)} slot counts, at worst {max(extra):.1%} over.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 80])
    torch.set_num_threads(1)
    print("| layers | ops | budget | tiling | seconds | process GiB |\n|---|---|---|---|---|---|")
    problems = [time_planning(layers) for layers in parser.parse_args().layers]
    report_sweep(problems[0])
    report_optimum()


if __name__ == "__main__":
    main()
