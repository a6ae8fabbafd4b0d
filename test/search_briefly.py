"""Runs a script with the brief search: python search_briefly.py SCRIPT [ARGUMENT ...]"""

import runpy
import sys
from pathlib import Path

from properties import brief_search, speed_up_tracing

if __name__ == "__main__":
    speed_up_tracing()
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    with brief_search():
        runpy.run_path(sys.argv[0], run_name="__main__")
