"""Turns the results of scripts/bench.py into a picture for each run, and the tables in docs/benchmarks.md."""

from __future__ import annotations

import json
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from record import record

DOCS = Path(__file__).parent.parent / "docs"
MIB = 2**20
NOISE = "default, timed again"
Row = dict[str, Any]


def by_model(result: dict[str, Any]) -> dict[str, dict[str, Row]]:
    return {
        model: {row["name"]: row for row in rows}
        for model, rows in groupby(result["rows"], itemgetter("model"))
    }


def title(result: dict[str, Any]) -> str:
    return f"{result['hardware']}, torch {result['torch']}, {result['compiler']}"


def draw(result: dict[str, Any], path: Path) -> None:
    models = by_model(result)
    peers = list(dict.fromkeys(r["name"] for r in result["rows"] if "peak" in r and not r.get("ours")))
    grid = -(-len(models) // 3), min(len(models), 3)
    figure = Figure(figsize=(11, 3.1 * grid[0] + 1.1), layout="constrained")
    legend = {}
    for index, (model, rows) in enumerate(models.items(), 1):
        axes = figure.add_subplot(*grid, index)
        measured = (row for row in rows.values() if row.get("right"))
        points = {
            row["name"]: (row["peak"] / MIB, row["seconds"] / rows["default"]["seconds"]) for row in measured
        }
        ours = sorted(point for name, point in points.items() if rows[name].get("ours"))
        (legend["ac_compile"],) = axes.plot(*zip(*ours, strict=True), "o-", color="black", markersize=4)
        for style, name in enumerate(peers):
            if name in points:
                (legend[name],) = axes.plot(
                    *points[name], "sD^vPX*h"[style % 8], color=f"C{style}", markersize=8
                )
        axes.set(title=model, xlabel="measured peak, MiB", ylabel="step time / default's", xlim=0)
        axes.grid(alpha=0.3)
    figure.suptitle(title(result))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def cell(rows: dict[str, Row], name: str) -> str:
    if (row := rows.get(name)) is None:
        return ""
    if "error" in row:
        return "fails"
    ratio = f"{row['seconds'] / rows['default']['seconds']:.2f}"
    return (
        ratio
        if name == NOISE
        else f"{row['peak'] / MIB:.0f}, {ratio}{'' if row['right'] else ', wrong gradients'}"
    )


def table(result: dict[str, Any], picture: str) -> str:
    models = by_model(result)
    is_ours = {row["name"]: bool(row.get("ours")) for row in result["rows"]}
    lines = [f"### {title(result)}", "", f"![Step time against peak]({picture})", ""]
    lines += [f"| peak MiB, time | {' | '.join(models)} |", "|---" * (len(models) + 1) + "|"]
    for name in sorted(is_ours, key=lambda name: (is_ours[name], name in ("min", NOISE))):
        label = f"**ours**, {name}" if is_ours[name] else name
        lines.append(f"| {label} | {' | '.join(cell(rows, name) for rows in models.values())} |")
    return "\n".join([*lines, "", *summary(models)])


def summary(models: dict[str, dict[str, Row]]) -> list[str]:
    ours = [
        (row, rows) for rows in models.values() for row in rows.values() if row.get("ours") and "peak" in row
    ]
    times = [row["seconds"] / rows[row["rival"]]["seconds"] for row, rows in ours if "rival" in row]
    floors = [
        row["peak"]
        / min(peer["peak"] for peer in rows.values() if peer.get("right") and not peer.get("ours"))
        for row, rows in ours
        if row["name"] == "min"
    ]
    planned = [row["planned"] / row["peak"] - 1 for row, _ in ours]
    compiles = [
        row["compile_seconds"] / rows["default"]["compile_seconds"] for row, rows in ours if row["budget"]
    ]
    return [
        f"- At a rival's peak, our step time over its: {geometric_mean(times):.2f} (geometric mean), "
        f"{max(times):.2f} at worst.",
        f'- `"min"` over the lowest rival\'s peak: {geometric_mean(floors):.2f} (geometric mean).',
        f"- `Plan.peak` is {min(planned):.1%} to {max(planned):.1%} above the measured peak.",
        f"- With a budget, compiling takes {geometric_mean(compiles):.1f} times the default's, "
        f"{max(compiles):.1f} at worst.",
    ]


def main() -> None:
    tables = []
    for path in sorted((DOCS / "figures").glob("*.json"), reverse=True):
        result = json.loads(path.read_text())
        draw(result, path.with_suffix(".png"))
        tables.append(table(result, f"figures/{path.stem}.png"))
    record("steps", text := "\n\n".join(tables))
    print(text)


if __name__ == "__main__":
    main()
