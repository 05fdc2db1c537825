"""Starting the processes of a test with several ranks."""

import datetime
import os
import socket
import sys
import time

import torch

TIMEOUT = datetime.timedelta(seconds=90)  # of one collective call
_LAUNCH_TIMEOUT_SECONDS = 600
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def set_up_rank(port, directory, **variables):
    """Prepare a launched process to join the group at ``port``. ``variables`` are ``LOCAL_RANK`` or ``NODE_RANK``."""
    os.chdir(directory)
    os.environ |= {name: str(value) for name, value in variables.items()}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE}
    torch.set_num_threads(1)


def launch_ranks(function, *args, count):
    """Call ``function(rank, *args)`` in ``count`` processes. None outlives this call."""
    context = torch.multiprocessing.start_processes(function, args, count, join=False, start_method="forkserver")
    deadline = time.monotonic() + _LAUNCH_TIMEOUT_SECONDS
    try:
        while not context.join(1):
            assert time.monotonic() < deadline, "a rank hangs"
    finally:
        for process in context.processes:
            process.kill()
