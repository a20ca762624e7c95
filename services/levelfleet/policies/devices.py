"""Where a network runs, and in what precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from levelfleet.core.errors import TaskError


def pick_device(wanted: str, field: str = "resources.device") -> torch.device:
    """`wanted` is auto, cpu or cuda. A GPU's number may follow, as in cuda:1."""
    if wanted.startswith("auto"):
        wanted = wanted.replace("auto", "cuda") if torch.cuda.is_available() else "cpu"
    if wanted != "cpu" and not torch.cuda.is_available():
        raise TaskError(
            f"{field} is cuda, but torch {torch.__version__} finds no CUDA device here; "
            "use auto, or install a CUDA build of torch"
        )
    return torch.device(wanted)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """`auto` takes it only in hardware: emulated, it is 15 times slower than float32."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bfloat16()


@cache
def cpu_has_bfloat16() -> bool:
    with suppress(OSError):
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
    return False


def autocast(device: torch.device, bfloat16: bool) -> AbstractContextManager[object]:
    if not bfloat16:
        return nullcontext()
    # A pass uses each weight once, and a cache of their casts would be shared between threads.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def without_tf32() -> Iterator[None]:
    """torch has one switch for the whole process, which goes on to serve other jobs."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def staging(shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> Tensor:
    """Empty host memory, from which that device can copy while the host goes on."""
    kind = torch.from_numpy(np.empty(0, dtype)).dtype
    return torch.empty(shape, dtype=kind, pin_memory=device.type == "cuda")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """On a CPU it shares the array's memory, unless that is read-only."""
    if device.type != "cuda" and array.flags.writeable:
        return torch.from_numpy(np.ascontiguousarray(array)).to(device)
    staged = staging(array.shape, array.dtype, device)
    np.copyto(staged.numpy(), array)
    return staged.to(device, non_blocking=True)
