"""A folder of numbered checkpoints: background saves, retention and recovery.

The modules `distributed`, `transformers` and `lightning` connect archiver to
`torch.distributed.checkpoint`, to the Hugging Face `Trainer`, and to Lightning.
"""

from archiver.checkpoints.manager import Checkpoints
from archiver.checkpoints.per_rank import PerRank
from archiver.checkpoints.retention import Best, Every, Latest

__all__ = ["Best", "Checkpoints", "Every", "Latest", "PerRank"]
