"""Listening sockets."""

import socket
import sys


def keep_port_to_itself(listener: socket.socket) -> None:
    """Lets a restarted server take its port at once, and lets no other program take it meanwhile.

    On Windows, SO_REUSEADDR would allow just that.
    """
    if sys.platform == "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
    else:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
