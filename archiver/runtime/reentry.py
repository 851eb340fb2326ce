"""Mark a call that began while another call was stopped halfway, as in a signal handler.

The stopped call may hold any lock, such as that of a connection pool or of an import, and cannot
release it until the new call returns. So a reentered call starts no threads and shares no
connections.
"""

from __future__ import annotations

from contextvars import ContextVar

depth: ContextVar[int] = ContextVar("depth", default=0)
"""How many stopped calls wait for this one. Set it only in a copy of the context."""
