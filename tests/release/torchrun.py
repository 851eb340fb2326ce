"""The real `torchrun`, but with its store and the ranks listening only on 127.0.0.1.

torch's store listens on every address, unless it is given a socket. So this starts the store, and
`torchrun` then shares it, because it is in the same process and has the same port.

The ranks are forked, so that torch is imported once and not three times.
"""

import os
import socket
import sys

import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    forking = ["--run-path", "--start-method=fork"]
    run.main([f"--master-addr={host}", f"--master-port={port}", *forking, *sys.argv[1:]])
