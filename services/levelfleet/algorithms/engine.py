"""The fast path from a batch to a gradient.

The encoder runs once per distinct observation, in micro-batches that fit the CPU's cache. These
run side by side on single-threaded torch, and their gradients are added in a fixed order. So the
result is the exact minibatch gradient, and its bits do not depend on the number of threads.

On a GPU the batch's frames stay on the device as uint8, and nothing here waits for a result.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.pieces import Piece
from levelfleet.errors import TaskError
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.devices import autocast, upload, uses_bfloat16

Metrics = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Metrics]]
"""(members, logits, values) to the members' share of the loss and of each metric."""

_CUDA_MICRO_BATCH = 4096
# Each new batch size costs oneDNN or cuDNN a kernel set-up, and memory to keep it.
_CPU_SIZE_STEP, _CUDA_SIZE_STEP = 4, 256
_T = TypeVar("_T")


class Team(Protocol):
    """Learners that hold the same batch, and each take a share of every minibatch."""

    rank: int
    size: int

    def add_up(self, tensor: Tensor) -> None:
        """Replaces the tensor with the sum of every learner's."""


class Engine:
    def __init__(
        self,
        network: ActorCritic,
        device: torch.device,
        *,
        micro_batch: int,
        threads: int = 1,
        precision: str = "auto",
        compiled: bool = False,
        team: Team | None = None,
        check_stop: Callable[[], None] = lambda: None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.network, self.device = network.to(device), device
        self.bfloat16 = uses_bfloat16(precision, device)
        self._on_cpu = device.type == "cpu"
        self._micro_batch = micro_batch if self._on_cpu else max(micro_batch, _CUDA_MICRO_BATCH)
        self._compiled = torch.compile(network.encode, dynamic=True) if compiled else None
        self._team, self._check_stop, self._warn = team, check_stop, warn
        self._frames: Tensor | None = None
        self._pool = ThreadPoolExecutor(threads, "gradient", torch.set_num_threads, (1,))
        self._spreads_pieces = threads > 1 and self._on_cpu
        self.pool_seconds = 0.0
        """CPU time spent by threads other than the caller's."""

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def tensor(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def load(self, batch: Batch) -> None:
        """Makes this the batch that observation numbers refer to."""
        self._batch = batch
        if self._on_cpu and self.network.spec.pool == 1:
            return
        # Each frame is copied to the device, or pooled, once for the whole update. Where they do
        # not fit, each micro-batch brings its own.
        with suppress(torch.OutOfMemoryError):
            blocks = (map if self._on_cpu else self._pool.map)(self.tensor, batch.frame_blocks)
            frames = torch.cat([self.network.shrink(block) for block in blocks])
            self._frames = frames[self.tensor(batch.frame_places)]

    def unload(self) -> None:
        del self._batch
        self._frames = None

    def values(self, observations: np.ndarray) -> Tensor:
        """The present network's values of a flat array of observations."""
        values = torch.empty(len(observations), device=self.device)

        @torch.no_grad()
        def evaluate(piece: Piece, index: int) -> Tensor:
            return self.network.heads(self._features(piece.observations))[1]

        def evaluate_all(pieces: list[Piece]) -> None:
            for piece, result in zip(pieces, self._map(evaluate, pieces), strict=True):
                values[self.tensor(piece.members)] = result

        if len(observations):
            self._in_pieces(Piece.whole(observations), evaluate_all)
        return values

    def backward(self, observations: np.ndarray, loss: Loss, rng: np.random.Generator) -> Metrics:
        """Sets each parameter's gradient to that of the loss, and returns the summed metrics.

        `observations` is flat for independent samples, or [envs, steps] for trajectories.
        """
        parameters, team = list(self.network.parameters()), self._team
        rank, size = (team.rank, team.size) if team else (0, 1)
        shares = Piece.whole(observations).cut(size)
        work = partial(self._gradients, parameters, loss, int(rng.integers(2**62)) + (rank << 32))
        gradients, metrics = self._in_pieces(shares[rank % len(shares)], work)
        if team:
            # With fewer shares than learners, the spare ones add nothing.
            gradients, metrics = _add_up(team, gradients, metrics, counts=rank < len(shares))
        for parameter, total in zip(parameters, gradients, strict=True):
            # Fused optimisers walk a parameter and its gradient in memory order.
            same_layout = total.stride() == parameter.stride()
            parameter.grad = total if same_layout else torch.empty_like(parameter).copy_(total)
        return metrics

    def _gradients(
        self, parameters: Sequence[Tensor], loss: Loss, dropout_seed: int, pieces: list[Piece]
    ) -> tuple[Sequence[Tensor], Metrics]:
        dropout = self.network.spec.dropout

        def differentiate(piece: Piece, index: int) -> tuple[Sequence[Tensor], Metrics]:
            features = self._features(piece.observations, self._compiled)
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
        return totals, metrics

    def _in_pieces(self, whole: Piece, work: Callable[[list[Piece]], _T]) -> _T:
        """Tries again with smaller pieces when memory runs out, and eagerly if compiling fails."""
        while True:
            pieces = whole.cut_to(self._micro_batch, in_pairs=self._on_cpu)
            try:
                return work(pieces)
            except torch.OutOfMemoryError:
                if self._micro_batch == 1:
                    raise TaskError(
                        "the learner's device runs out of memory even on the smallest "
                        "micro-batch; use a smaller network or algorithm.rollout"
                    ) from None
                largest = max(len(np.unique(piece.observations)) for piece in pieces)
                self._micro_batch = max(min(self._micro_batch, largest) // 2, 1)
                self._warn(f"out of memory; going on with micro-batches of {self._micro_batch}")
            except RuntimeError as error:
                if not self._compiled:
                    raise
                self._compiled = None
                self._warn(f"torch.compile failed, so training is slower: {str(error)[:300]}")

    def _features(
        self, observations: np.ndarray, encode: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        distinct, places = np.unique(observations, return_inverse=True)
        step = min(_CPU_SIZE_STEP if self._on_cpu else _CUDA_SIZE_STEP, self._micro_batch)
        rows = self._batch.stacks[np.resize(distinct, -(-len(distinct) // step) * step)]
        if self._frames is None:
            stacks = self.tensor(self._batch.frames.gather(rows))
        else:
            stacks = self._frames[self.tensor(rows)]
        with autocast(self.device, self.bfloat16):
            features = (encode or self.network.encode)(stacks)
        return features.float().index_select(0, self.tensor(places)).view(*observations.shape, -1)

    def _map(self, work: Callable[[Piece, int], _T], pieces: Sequence[Piece]) -> Iterator[_T]:
        def checked(piece: Piece, index: int) -> _T:
            self._check_stop()
            return work(piece, index)

        def timed(piece: Piece, index: int) -> tuple[_T, float]:
            began = time.thread_time()
            return checked(piece, index), time.thread_time() - began

        if not self._spreads_pieces or len(pieces) < 2:
            yield from map(checked, pieces, range(len(pieces)))
            return
        for result, seconds in self._pool.map(timed, pieces, range(len(pieces))):
            self.pool_seconds += seconds
            yield result


def _add_up(
    team: Team, gradients: Sequence[Tensor], metrics: Metrics, counts: bool
) -> tuple[Sequence[Tensor], Metrics]:
    """Sums both over the team, in one exchange."""
    parts = [*gradients, *metrics.values()]
    flat = torch.cat([part.flatten() for part in parts])
    team.add_up(flat if counts else flat.zero_())
    sums = flat.split([part.numel() for part in parts])
    shaped = [total.view(part.shape) for total, part in zip(sums, parts, strict=True)]
    return shaped[: len(gradients)], dict(zip(metrics, shaped[len(gradients) :], strict=True))
