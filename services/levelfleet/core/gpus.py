"""This machine's GPUs as NVIDIA's driver sees them. That takes neither torch nor a CUDA context."""

import ctypes
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

_VARIABLE = "LEVELFLEET_NODE_GPUS"
_VERSION_MISMATCH, _EXCLUSIVE_PROCESS = 18, 3


class Card(NamedTuple):
    entry: str
    """What selects it in CUDA_VISIBLE_DEVICES."""
    uuid: str
    name: str


class Reading(NamedTuple):
    """All zero if the driver does not tell."""

    number: int = 0
    """As nvidia-smi counts."""
    total_bytes: int = 0
    free_bytes: int = 0
    has_bfloat16: bool = False
    is_exclusive: bool = False
    """It admits one process at a time."""


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnvidia-ml.so.1")
    if status := library.nvmlInit_v2():
        raise OSError(status, "nvmlInit")
    return library


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise OSError(status, function)


def _number(function: str, *arguments: object) -> int:
    """0 if the driver does not tell."""
    found = ctypes.c_int()
    with suppress(OSError):
        _call(function, *arguments, ctypes.byref(found))
    return found.value


def has_card() -> bool:
    """Whether there is one that CUDA_VISIBLE_DEVICES does not hide, working or not."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return False
    return needs_reboot() or _number("nvmlDeviceGetCount_v2") > 0


def needs_reboot() -> bool:
    """The driver has been upgraded, and the kernel still runs the old one."""
    try:
        _library()
    except OSError as error:
        return error.errno == _VERSION_MISMATCH
    return False


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver knows."""
    version = _number("nvmlSystemGetCudaDriverVersion_v2")
    return (version // 1000, version % 1000 // 10) if version else None


def first_capability() -> tuple[int, int] | None:
    handle = ctypes.c_void_p()
    with suppress(OSError):
        _call("nvmlDeviceGetHandleByIndex_v2", 0, ctypes.byref(handle))
        return _capability(handle)
    return None


def _capability(handle: ctypes.c_void_p) -> tuple[int, int] | None:
    major = ctypes.c_int()
    minor = _number("nvmlDeviceGetCudaComputeCapability", handle, ctypes.byref(major))
    return (major.value, minor) if major.value else None


def read(card: Card) -> Reading:
    handle, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    for kind in ("GPU", "MIG"):
        with suppress(OSError):
            _call("nvmlDeviceGetHandleByUUID", f"{kind}-{card.uuid}".encode(), ctypes.byref(handle))
            _call("nvmlDeviceGetMemoryInfo", handle, memory)
            return Reading(
                _number("nvmlDeviceGetIndex", handle),
                total_bytes=memory[0],
                free_bytes=memory[1],
                has_bfloat16=(_capability(handle) or (0, 0)) >= (8, 0),
                is_exclusive=_number("nvmlDeviceGetComputeMode", handle) == _EXCLUSIVE_PROCESS,
            )
    return Reading()


def offer(cards: Sequence[Card]) -> None:
    """Makes these the GPUs of the node that this process goes on to start."""
    os.environ[_VARIABLE] = json.dumps(cards)


def offered() -> list[Card]:
    return [Card(*fields) for fields in json.loads(os.environ.get(_VARIABLE, "[]"))]


def confine_to(index: int | None) -> None:
    """Lets this process see one of its node's GPUs, or none. CUDA must not have started."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if index is None else offered()[index].entry
