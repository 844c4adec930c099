"""Addresses, ports and the token."""

import ipaddress
import os
import socket
import sys

import psutil

from tandem.errors import InputError

TOKEN_VARIABLE = "TANDEM_TOKEN"
LOOPBACK = "127.0.0.1"
BACKLOG = 4096


def given_token() -> str | None:
    """Read the token from the environment, if it is set."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not all("!" <= character <= "~" for character in token):
        raise InputError(f"{TOKEN_VARIABLE} must be printable ASCII without spaces, because it travels in a header.")
    return token or None


def is_loopback(host: str) -> bool:
    """Whether every address of this host is on loopback."""
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def is_loopback_address(host: str) -> bool:
    """Whether this is "localhost" or a loopback address. Unlike `is_loopback`, it resolves no names."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def interface_of(address: str) -> str | None:
    """The name of the network interface that has this address."""
    wanted = LOOPBACK if is_loopback_address(address) else address
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(each.address == wanted for each in found)), None)


def join_address(host: str, port: int) -> str:
    """Write a host and a port as one."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(host: str, port: int) -> str:
    """The URL of an HTTP server."""
    return f"http://{join_address(host, port)}"


def listen(host: str, port: int = 0) -> socket.socket:
    """Open a listening socket on this host's address alone. Port 0 takes a free one."""
    return socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=BACKLOG
    )


def listen_for_peers(host: str, port: int = 0) -> socket.socket:
    """Listen where other machines will look for `host`.

    A machine may resolve its own name to loopback, so a name means all its addresses. An address means just that one.
    """
    try:
        address = ipaddress.ip_address(LOOPBACK if host == "localhost" else host)
    except ValueError:
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True)
        return listen("", port)
    return listen(str(address), port)


def reserve_port(host: str) -> tuple[int, socket.socket]:
    """Find a free port for a server. While the returned socket is open, Linux gives that port to nobody else."""
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so a server that names the port can still bind it
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":  # elsewhere it would keep the server out too
        holder.close()
    return port, holder
