"""Run a function on several ranks, over gloo on loopback."""

import os
import tempfile
from datetime import timedelta

import torch.distributed as dist

from tests.processes import FORK_SERVER


def _main(rank, count, store, results, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{store}", **options)
    results.put((rank, function(rank, *args)))
    dist.destroy_process_group()


def on_ranks(count, function, *args):
    """Return `{rank: function(rank, *args)}` for the ranks that got that far."""
    with tempfile.TemporaryDirectory() as folder:
        results = FORK_SERVER.SimpleQueue()
        shared = count, f"{folder}/store", results, function, args
        ranks = [FORK_SERVER.Process(target=_main, args=(rank, *shared)) for rank in range(count)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return dict(results.get() for _ in iter(results.empty, True))
