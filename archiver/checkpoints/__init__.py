"""A folder of numbered checkpoints: background saves, retention and recovery.

`distributed` serves `torch.distributed.checkpoint`, and `lightning` serves Lightning.
"""

from archiver.checkpoints.manager import Checkpoints
from archiver.checkpoints.per_rank import PerRank
from archiver.checkpoints.retention import Best, Every, Latest

__all__ = ["Best", "Checkpoints", "Every", "Latest", "PerRank"]
