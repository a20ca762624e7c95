"""Channels and servers with our limits, keepalives, token and TLS."""

import hmac
import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from levelfleet.core.errors import BadInput, ClusterError

CHUNK_BYTES = 1024 * 1024
MAX_CONTROL_BYTES = 64 * 1024 * 1024
MAX_UNROLL_BYTES = 1024 * 1024 * 1024
MIN_TOKEN_LENGTH = 16
# Signs that the peer is gone for now, and that the call is worth repeating.
TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)

_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(frozen=True)
class Credentials:
    """The cluster's token, and the paths of its TLS files if it uses TLS."""

    token: str = field(repr=False)
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    def __post_init__(self) -> None:
        if not (self.token.isascii() and self.token.isprintable()):
            raise BadInput("the token must be printable ASCII")

    @classmethod
    def from_environment(cls, token: str | None = None) -> "Credentials":
        tls = (os.environ.get(f"LEVELFLEET_TLS_{part}") or None for part in ("CA", "CERT", "KEY"))
        return cls((token or token_from_environment() or "").strip(), *tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),)


def token_from_environment() -> str | None:
    if token := os.environ.get("LEVELFLEET_TOKEN"):
        return token.strip()
    if path := os.environ.get("LEVELFLEET_TOKEN_FILE"):
        return _read(path, "LEVELFLEET_TOKEN_FILE").decode(errors="replace").strip()
    return None


def open_channel(
    address: str, credentials: Credentials, *, server_name: str | None = None
) -> grpc.Channel:
    """`server_name` is the name in the server's certificate, where that is not its address."""
    options: list[tuple[str, Any]] = [
        *_KEEPALIVE,
        ("grpc.max_receive_message_length", MAX_UNROLL_BYTES),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ]
    if not (trusted := credentials.tls_ca or credentials.tls_cert):
        return grpc.insecure_channel(address, options)
    if server_name:
        options.append(("grpc.ssl_target_name_override", server_name))
    roots = grpc.ssl_channel_credentials(_read(trusted, "LEVELFLEET_TLS_CA"))
    return grpc.secure_channel(address, roots, options)


def open_server(
    address: str, credentials: Credentials, max_message_bytes: int, also: str = ""
) -> tuple[grpc.aio.Server, int]:
    """A server that is not started yet, and its port. `also` is a second address for it."""
    check_server_credentials(credentials)
    options = [
        *_KEEPALIVE,
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        ("grpc.max_receive_message_length", max_message_bytes),
        ("grpc.so_reuseport", 0),
    ]
    server = grpc.aio.server(interceptors=[_RequireToken(credentials)], options=options)
    port = _listen(server, address, credentials)
    if also:
        _listen(server, also, credentials)
    return server, port


def _listen(server: grpc.aio.Server, address: str, credentials: Credentials) -> int:
    try:
        if credentials.tls_cert and credentials.tls_key:
            pair = (_read(credentials.tls_key, "key"), _read(credentials.tls_cert, "certificate"))
            return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        return server.add_insecure_port(address)
    except RuntimeError:
        raise ClusterError(f"cannot listen on {address}; is the port in use?") from None


def check_server_credentials(credentials: Credentials) -> None:
    if len(credentials.token) < MIN_TOKEN_LENGTH:
        raise BadInput(
            f"a server needs a token of at least {MIN_TOKEN_LENGTH} characters, in "
            "LEVELFLEET_TOKEN or in the file that LEVELFLEET_TOKEN_FILE names"
        )
    paths = {"CERT": credentials.tls_cert, "KEY": credentials.tls_key}
    if credentials.tls_ca or any(paths.values()):
        for part, path in paths.items():
            if not path:
                raise BadInput(f"a server that uses TLS also needs LEVELFLEET_TLS_{part}")
            _read(path, f"LEVELFLEET_TLS_{part}")


def chunks(data: bytes) -> Iterator[bytes]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _read(path: str, what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {what} at {path}: {error.strerror}") from None


class _RequireToken(grpc.aio.ServerInterceptor):
    def __init__(self, credentials: Credentials) -> None:
        self._expected = credentials.metadata[0][1].encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        is_health = handler_call_details.method.startswith("/grpc.health.v1.Health/")
        if is_health or hmac.compare_digest(given.encode(), self._expected):
            return await continuation(handler_call_details)
        # A streaming handler refuses before any request is read.
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
