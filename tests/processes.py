"""New processes that start quickly, and inherit no client or thread of the test's own."""

import multiprocessing

FORK_SERVER = multiprocessing.get_context("forkserver")
# There is one server to a process, so this is the one list of what it imports.
FORK_SERVER.set_forkserver_preload(
    [
        *("archiver.api", "hypothesis", "pytest", "tests.backends", "tests.fidelity.corpus"),
        *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.tensor"),
    ]
)
