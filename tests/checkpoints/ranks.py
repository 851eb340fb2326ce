"""Run a function on several ranks, over gloo on loopback."""

import multiprocessing
import os
import tempfile
from datetime import timedelta

import torch.distributed as dist

# Forking from a server that has only imported torch is quick, and safe for its threads.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch.distributed.checkpoint", "torch.distributed.tensor"])


def _main(rank, count, store, results, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{store}", **options)
    results.put((rank, function(rank, *args)))
    dist.destroy_process_group()


def on_ranks(count, function, *args):
    """Return `{rank: function(rank, *args)}` for the ranks that got that far."""
    with tempfile.TemporaryDirectory() as folder:
        results = CONTEXT.SimpleQueue()
        shared = count, f"{folder}/store", results, function, args
        ranks = [CONTEXT.Process(target=_main, args=(rank, *shared)) for rank in range(count)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return dict(results.get() for _ in iter(results.empty, True))
