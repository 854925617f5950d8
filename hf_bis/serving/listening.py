"""Runs the server until it is told to stop."""

import ipaddress
import socket
from typing import Any

import uvicorn

from hf_bis.errors import InputError
from hf_bis.serving.limits import API_KEY_VARIABLE


def bound_socket(host: str, port: int, api_key: str | None) -> socket.socket:
    """Take the port before a model is loaded. Raises if others could reach it without a key."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{host} is not an address of this machine: {error}.") from None
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not (api_key or ipaddress.ip_address(address[0]).is_loopback):
        raise InputError(f"Other machines can reach {address[0]}, so set a key with --api-key or {API_KEY_VARIABLE}.")
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(f"Could not listen on {host}, port {port}: {error.strerror}.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    """Where it listens."""
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def server_for(app: Any) -> uvicorn.Server:
    """On SIGTERM or Ctrl-C its `run` takes no new connections, and finishes the requests that it has."""
    # Load balancers keep idle connections for a minute, and fail a request on one that closes first.
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=75))
