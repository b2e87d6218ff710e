"""Taking the port, with a clear error. It imports little, so that a command can ask early."""

import errno
import socket

from dcn.errors import SettingsError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise SettingsError(f"Port {port} of {host} is in use. Choose another with --port.") from None
        raise SettingsError(f"Cannot listen on port {port} of {host}: {error}") from None
    listener.setblocking(False)
    return listener
