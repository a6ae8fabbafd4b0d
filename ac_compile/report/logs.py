"""The switch that prints each plan as it is made."""

from __future__ import annotations

import logging
import os
import warnings

SWITCH = "AC_COMPILE_LOG"
_LEVELS = {
    **dict.fromkeys(("", "0", "false", "no", "off")),
    **dict.fromkeys(("1", "true", "yes", "on", "info"), logging.INFO),
    "debug": logging.DEBUG,
}


def log_if_asked() -> None:
    """Without the switch, the "ac_compile" logger is left as the application set it up."""
    value = os.environ.get(SWITCH, "")
    if (word := value.strip().lower()) not in _LEVELS:
        warnings.warn(f"{SWITCH}={value!r} is not known, and is ignored. Use 1, debug or 0.", stacklevel=2)
    elif level := _LEVELS[word]:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[ac_compile] %(message)s"))
        logger = logging.getLogger("ac_compile")
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False  # The application's own handlers would print each plan again.
