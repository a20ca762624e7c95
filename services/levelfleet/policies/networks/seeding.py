"""Layers draw from torch's one global generator. Here each use of it gets a seed of its own."""

import random
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from levelfleet.spec.networks import Habits

_generator_lock = threading.RLock()
_CPU = torch.device("cpu")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For making layers, which draw their first weights from that generator."""
    with _generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Python's, NumPy's and torch's on the CPU. Afterwards, the program has its own states back."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def all_seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """As `seeded_globals`, with the device's generator too. Other threads wait their turn."""
    gpus = [device] if device.type == "cuda" else []
    with _generator_lock, seeded_globals(seed), torch.random.fork_rng(devices=gpus):
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


class OwnStream(TorchFunctionMode):
    """Gives this thread's random functions a stream of their own, whatever other threads draw."""

    def __init__(self, names: Collection[str], seed: int) -> None:
        super().__init__()
        self._names, self._state = names, torch.Generator().manual_seed(seed).get_state()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if not (name in self._names or "dropout" in name):
            return function(*args, **(kwargs or {}))
        with _generator_lock, torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._state)
            result = function(*args, **(kwargs or {}))
            self._state = torch.get_rng_state()
        return result


def chance(habits: Habits, device: torch.device, *place: int) -> AbstractContextManager[object]:
    """Within it, what an encoder draws depends on these numbers alone."""
    if not habits.draws:
        return nullcontext()
    seed = int(np.random.SeedSequence(place).generate_state(1)[0])
    if habits.is_indivisible or device.type != "cpu":
        return all_seeded(seed, device)
    return OwnStream(habits.draws, seed)
