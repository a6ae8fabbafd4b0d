"""Every private torch import and every difference between torch versions."""

from .version import require_supported

require_supported()
