"""Run a function on several ranks, over gloo on loopback."""

import os
import tempfile
import traceback
import warnings
from datetime import timedelta

import torch.distributed as dist

from tests.processes import FORK_SERVER

_TIMEOUT = timedelta(seconds=120)
_POOL_RANKS = 4


def _main(rank, count, store, results, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = {"rank": rank, "world_size": count, "timeout": _TIMEOUT}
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


def _serve(rank, pipes):
    groups = {count: dist.new_group([*range(count)], _TIMEOUT) for count in (2, 3, _POOL_RANKS)}
    for count, function, args in iter(pipes[rank].recv, None):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                pipes[rank].send((function(groups[count], *args), None))
        except BaseException:
            pipes[rank].send((None, traceback.format_exc()))


class Pool:
    """Ranks that start once, and make groups of two, three and four."""

    def __init__(self, folder):
        self._pipes, theirs = zip(*(FORK_SERVER.Pipe() for _ in range(_POOL_RANKS)))
        self._unused = FORK_SERVER.SimpleQueue()
        shared = _POOL_RANKS, folder / "store", self._unused, _serve, (theirs,)
        self._ranks = [
            FORK_SERVER.Process(target=_main, args=(rank, *shared), daemon=True)
            for rank in range(_POOL_RANKS)
        ]
        for process in self._ranks:
            process.start()
        for pipe in theirs:
            pipe.close()

    def run(self, count, function, *args):
        """Return `function(group, *args)` of each rank. A warning on a rank is an error."""
        for pipe in self._pipes[:count]:
            pipe.send((count, function, args))
        results, failures = zip(*(pipe.recv() for pipe in self._pipes[:count]))
        assert not any(failures), "\n".join(filter(None, failures))
        return list(results)

    def close(self):
        for process in self._ranks:
            process.kill()
            process.join()
