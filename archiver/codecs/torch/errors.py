"""An error that derives from one of torch's. `archiver.errors` must not import torch."""

from __future__ import annotations

import torch

from archiver.errors import OutOfMemoryError, RebuildError


class DeviceMemoryError(OutOfMemoryError, RebuildError, torch.OutOfMemoryError):
    """The tensors do not fit on their device."""
