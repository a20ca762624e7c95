"""Passes a TCP connection on to a server that is started when it is first needed."""

import asyncio
import logging
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable
from contextlib import closing, suppress

_CHUNK_BYTES = 256 * 1024

_log = logging.getLogger(__name__)


async def relay(
    open_server: Callable[[], tuple[str, int]], reader: StreamReader, writer: StreamWriter
) -> None:
    """`open_server` returns the server's host and port, once it listens."""
    with closing(writer), suppress(ConnectionError):
        if not (opening := await reader.read(_CHUNK_BYTES)):  # it only probed the port
            return
        try:
            inner_reader, inner_writer = await asyncio.open_connection(*open_server())
        except Exception:
            return _log.exception("cannot pass a connection on")
        with closing(inner_writer):
            inner_writer.write(opening)
            sending = asyncio.create_task(_copy(reader, inner_writer))
            await _copy(inner_reader, writer)
            sending.cancel()


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        writer.write_eof()
