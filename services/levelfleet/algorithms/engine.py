"""The fast path from a batch to a gradient.

The encoder runs once per distinct observation, in micro-batches that fit the CPU's cache. These
run side by side on single-threaded torch, and their gradients are added in a fixed order. So the
result is the exact minibatch gradient, and its bits do not depend on the number of threads.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import Batch
from levelfleet.errors import TaskError
from levelfleet.networks.actor_critic import ActorCritic

Metrics = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Metrics]]
"""(members, logits, values) to the members' share of the loss and of each metric."""

_CUDA_MICRO_BATCH = 4096
_UPLOAD_FRAMES = 2048
_T = TypeVar("_T")


@dataclass(frozen=True)
class Piece:
    """A micro-batch. `members` is the agent's own index of what it holds."""

    members: np.ndarray
    observations: np.ndarray


def pick_device(wanted: str) -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise TaskError(
            f"resources.device is cuda, but torch {torch.__version__} finds no CUDA device here; "
            "use device: auto, or install a CUDA build of torch"
        )
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


class Engine:
    def __init__(
        self,
        network: ActorCritic,
        device: torch.device,
        *,
        micro_batch: int,
        threads: int = 1,
        precision: str = "auto",
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.network, self.device = network.to(device), device
        self._on_cuda = device.type == "cuda"
        self.bfloat16 = precision == "bfloat16" or (
            precision == "auto"
            and self._on_cuda
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self._micro_batch = max(micro_batch, _CUDA_MICRO_BATCH) if self._on_cuda else micro_batch
        # Whether each frame is copied to the device, or pooled, once for the whole update.
        self._keeps_frames = self._on_cuda or network.spec.pool > 1
        self._check_stop = check_stop
        self._pool = None
        self.pool_seconds = 0.0
        """CPU time spent by threads other than the caller's."""
        if threads > 1 and not self._on_cuda:
            self._pool = ThreadPoolExecutor(threads, "gradient", torch.set_num_threads, (1,))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._on_cuda else tensor

    def load(self, batch: Batch) -> None:
        """Makes this the batch that observation numbers refer to."""
        self._batch = batch
        if self._keeps_frames:
            # Copies are asynchronous, so the host gathers one chunk while the last is in flight.
            rows = np.arange(len(batch.frames))
            chunks = np.array_split(rows, math.ceil(len(rows) / _UPLOAD_FRAMES))
            self._frames = torch.cat(
                [self.network.shrink(self.tensor(batch.frames.gather(c))) for c in chunks]
            )

    def unload(self) -> None:
        self.__dict__.pop("_batch")
        self.__dict__.pop("_frames", None)

    def split_samples(self, observations: np.ndarray) -> list[Piece]:
        """Splits independent samples so that equal observations share a piece."""
        order = np.argsort(observations, kind="stable")
        _, starts = np.unique(observations[order], return_index=True)
        # Even pieces keep the threads equally busy.
        size = math.ceil(len(starts) / math.ceil(len(starts) / self._micro_batch))
        return [Piece(part, observations[part]) for part in np.split(order, starts[size::size])]

    def split_trajectories(self, observations: np.ndarray) -> list[Piece]:
        """Splits [envs, steps] observations into pieces of whole rows."""
        pieces = math.ceil(len(np.unique(observations)) / self._micro_batch)
        rows = np.array_split(np.arange(len(observations)), min(pieces, len(observations)))
        return [Piece(part, observations[part]) for part in rows]

    def values(self, observations: np.ndarray) -> Tensor:
        """The present network's values of a flat array of observations."""
        values = torch.empty(len(observations), device=self.device)

        @torch.no_grad()
        def evaluate(piece: Piece, index: int) -> Tensor:
            return self.network.heads(self._features(piece.observations))[1]

        pieces = self.split_samples(observations) if len(observations) else []
        for piece, result in zip(pieces, self._map(evaluate, pieces), strict=True):
            values[self.tensor(piece.members)] = result
        return values

    def backward(self, pieces: Sequence[Piece], loss: Loss, rng: np.random.Generator) -> Metrics:
        """Sets each parameter's gradient to that of the summed loss, and sums the metrics."""
        parameters = list(self.network.parameters())
        dropout, dropout_seed = self.network.spec.dropout, int(rng.integers(2**62))

        def differentiate(piece: Piece, index: int) -> tuple[Sequence[Tensor], Metrics]:
            features = self._features(piece.observations)
            if dropout:
                generator = torch.Generator(self.device).manual_seed(dropout_seed + index)
                draws = torch.rand(features.shape, generator=generator, device=self.device)
                features = features * (draws >= dropout) / (1 - dropout)
            share, metrics = loss(self.tensor(piece.members), *self.network.heads(features))
            gradients = torch.autograd.grad(share, parameters)
            return gradients, {name: value.detach() for name, value in metrics.items()}

        results = self._map(differentiate, pieces)
        totals, metrics = next(results)
        for gradients, more in results:
            torch._foreach_add_(list(totals), list(gradients))
            metrics = {name: value + more[name] for name, value in metrics.items()}
        for parameter, total in zip(parameters, totals, strict=True):
            # Fused optimisers walk a parameter and its gradient in memory order.
            same_layout = total.stride() == parameter.stride()
            parameter.grad = total if same_layout else torch.empty_like(parameter).copy_(total)
        return metrics

    def _features(self, observations: np.ndarray) -> Tensor:
        distinct, places = np.unique(observations, return_inverse=True)
        # Each new batch size costs oneDNN a kernel set-up, and memory to keep it.
        rows = self._batch.stacks[np.resize(distinct, -(-len(distinct) // 4) * 4)]
        if self._keeps_frames:
            stacks = self._frames[self.tensor(rows)]
        else:
            stacks = torch.from_numpy(self._batch.frames.gather(rows))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            features = self.network.encode(stacks)
        return features.float().index_select(0, self.tensor(places)).view(*observations.shape, -1)

    def _map(self, work: Callable[[Piece, int], _T], pieces: Sequence[Piece]) -> Iterator[_T]:
        def checked(piece: Piece, index: int) -> _T:
            self._check_stop()
            return work(piece, index)

        def timed(piece: Piece, index: int) -> tuple[_T, float]:
            began = time.thread_time()
            return checked(piece, index), time.thread_time() - began

        if not self._pool or len(pieces) < 2:
            yield from map(checked, pieces, range(len(pieces)))
            return
        for result, seconds in self._pool.map(timed, pieces, range(len(pieces))):
            self.pool_seconds += seconds
            yield result
