"""The real `torchrun`, but with its store and the ranks listening only on 127.0.0.1.

torch's store listens on every address, unless it is given a socket. So this starts the store, and
`torchrun` then shares it, because it is in the same process and has the same port.
"""

import os
import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
