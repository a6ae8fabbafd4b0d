"""What other libraries and common habits need: Transformers, masks, lists of metrics, other engines."""

from ._torch.logs import unguarded_logs

__all__ = ["unguarded_logs"]
