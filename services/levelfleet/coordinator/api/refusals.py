"""Turns the errors that handlers raise into gRPC statuses."""

import inspect
import sqlite3
from collections.abc import Callable
from functools import wraps
from typing import Any

from grpc import StatusCode

from levelfleet.core.errors import BadInput
from levelfleet.store.jobs import UnknownJob

STORAGE_ERRORS = (OSError, sqlite3.OperationalError)
# gRPC carries the message in a header, and drops headers over 8 KB.
_MAX_MESSAGE_BYTES = 2000


class Stale(Exception):
    """A worker spoke of an attempt that is over."""


_CODES = (
    (UnknownJob, StatusCode.NOT_FOUND),
    (BadInput, StatusCode.INVALID_ARGUMENT),
    (Stale, StatusCode.FAILED_PRECONDITION),
)


def refusing(handler: Callable[..., Any]) -> Any:
    """Wraps a handler that returns one message or yields several."""

    @wraps(handler)
    async def wrapped(self: Any, request: Any, context: Any) -> Any:
        try:
            if not inspect.isasyncgenfunction(handler):
                return await handler(self, request, context)
            async for message in handler(self, request, context):
                await context.write(message)
            return None
        except (BadInput, Stale) as error:
            code, text = next(code for kind, code in _CODES if isinstance(error, kind)), str(error)
        except STORAGE_ERRORS as error:
            code, text = StatusCode.RESOURCE_EXHAUSTED, storage_message(error)
        await context.abort(
            code, text.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        )

    return wrapped


def storage_message(error: Exception) -> str:
    reason = getattr(error, "strerror", None) or error
    return f"the coordinator cannot use the disk of its home folder: {reason}"
