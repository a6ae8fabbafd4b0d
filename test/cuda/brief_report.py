"""scripts/gpu_report.py without the effort that only makes its figures better.

Each check's process imports this file again, so the changes are made at its top level.
"""

import gc
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "scripts"), str(ROOT / "test")]

import gpu_checks  # noqa: E402
import gpu_report  # noqa: E402
from properties import brief_search, speed_up_tracing  # noqa: E402

import ac_compile  # noqa: E402
from ac_compile.tiling import offers  # noqa: E402

gpu_checks.TIMED_STEPS = 1
# `explain` also reads back a floor, which the report does not show. A tiled one takes half a minute.
ac_compile.explain = mock.patch.object(offers, "LEAST_BYTES", 2**60)(ac_compile.explain)
(searching := brief_search()).__enter__()
speed_up_tracing()
gc.freeze()

if __name__ == "__main__":
    raise SystemExit(gpu_report.main())
