"""The server's socket, and the log line that says it is ready."""

import logging
import socket

from service.settings import ServerSettings
from storage.errors import UserError

log = logging.getLogger(__name__)


def listen(settings: ServerSettings) -> socket.socket:
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token can wait 40 ms for an ACK
    # This closes a connection that takes nothing, some time after its stream is dropped.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1500 * settings.send_timeout_seconds))
    return listener


def announce(settings: ServerSettings, host: str, port: int) -> None:
    log.info("Serving %s at http://%s:%s", settings.model.model, f"[{host}]" if ":" in host else host, port)
