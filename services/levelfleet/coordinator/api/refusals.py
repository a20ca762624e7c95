"""Turns the errors that handlers raise into gRPC statuses."""

import inspect
import sqlite3
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from grpc import StatusCode

from levelfleet.core.errors import BadInput, UnknownJob

_T = TypeVar("_T")
# gRPC carries the message in a header, and drops headers over 8 KB.
_MAX_MESSAGE_BYTES = 2000


class Stale(Exception):
    """A worker spoke of an attempt that is over."""


def refusing(service: type[_T]) -> type[_T]:
    """Wraps each of a service's handlers, which are the methods whose names are capitalised."""
    for name, handler in list(vars(service).items()):
        if name[0].isupper():
            setattr(service, name, _wrap(handler))
    return service


def _wrap(handler: Callable[..., Any]) -> Any:
    @wraps(handler)
    async def wrapped(self: Any, request: Any, context: Any) -> Any:
        try:
            if not inspect.isasyncgenfunction(handler):
                return await handler(self, request, context)
            async for message in handler(self, request, context):
                await context.write(message)
            return None
        except UnknownJob as error:
            code, text = StatusCode.NOT_FOUND, str(error)
        except BadInput as error:
            code, text = StatusCode.INVALID_ARGUMENT, str(error)
        except Stale as error:
            code, text = StatusCode.FAILED_PRECONDITION, str(error)
        except (OSError, sqlite3.OperationalError) as error:
            code, reason = StatusCode.RESOURCE_EXHAUSTED, getattr(error, "strerror", None) or error
            text = f"the coordinator cannot use the disk of its home folder: {reason}"
        data = text.encode(errors="replace")[:_MAX_MESSAGE_BYTES]
        await context.abort(code, data.decode(errors="ignore"))

    return wrapped
