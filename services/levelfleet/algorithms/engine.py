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
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.pieces import Piece
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.devices import autocast, upload, uses_bfloat16

Metrics = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor], tuple[Tensor, Metrics]]
"""(members, their features) to the members' share of the loss and of each metric."""
Encode = Callable[[Tensor], Tensor]
"""From stacks to a row of features for each."""

_CUDA_MICRO_BATCH = 4096
# Each new batch size costs oneDNN or cuDNN a kernel set-up, and memory to keep it.
_CPU_SIZE_STEP, _CUDA_SIZE_STEP = 4, 256
_P = TypeVar("_P")
_T = TypeVar("_T")


class Observations(Protocol):
    def stacks_of(self, observations: np.ndarray) -> np.ndarray:
        """From their numbers. It is called from several threads."""


class Term(NamedTuple):
    """A loss over some observations: a flat array of samples, or [rows, steps] of trajectories."""

    observations: np.ndarray
    loss: Loss
    source: Observations | None = None
    """By default, the batch."""
    encode: Encode | None = None
    """By default, the network's."""
    drops_out: bool = True


_Job = tuple[Term, Piece]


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
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # actors may share this GPU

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
        """A reactive network's present values of a flat array of observations."""
        return self.evaluate(observations, lambda _, features: self.network.heads(features)[1])

    def evaluate(
        self,
        observations: np.ndarray,
        head: Callable[[Tensor, Tensor], Tensor],
        source: Observations | None = None,
        encode: Encode | None = None,
    ) -> Tensor:
        """`head(members, their features)` of them all, in their order, with no gradient."""

        @torch.no_grad()
        def of_piece(piece: Piece, index: int) -> Tensor:
            features = self._features(source, piece.observations, encode)
            return head(self.tensor(piece.members), features)

        def of_all() -> Tensor:
            pieces = self._cut(Piece.whole(observations))
            order = np.concatenate([piece.members for piece in pieces]).argsort()
            return torch.cat(list(self._map(of_piece, pieces)))[self.tensor(order)]

        return self._with_fallbacks(of_all)

    def backward(
        self, terms: Sequence[Term], rng: np.random.Generator, parameters: Sequence[Tensor] = ()
    ) -> Metrics:
        """Sets each parameter's gradient to that of the terms' sum, and returns their metrics."""
        parameters, team = parameters or list(self.network.parameters()), self._team
        rank, size = (team.rank, team.size) if team else (0, 1)
        seed, shares = int(rng.integers(2**62)) + (rank << 32), []
        for term in terms:
            cut = Piece.whole(term.observations).cut(size)
            # Where there are fewer shares than learners, the spare ones add zeros.
            shares.append((term if rank < len(cut) else _zeroed(term), cut[rank % len(cut)]))
        gradients, metrics = self._with_fallbacks(
            partial(self._gradients, parameters, shares, seed)
        )
        if team:
            gradients, metrics = _add_up(team, gradients, metrics)
        for parameter, total in zip(parameters, gradients, strict=True):
            # Fused optimisers walk a parameter and its gradient in memory order.
            same_layout = total.stride() == parameter.stride()
            parameter.grad = total if same_layout else torch.empty_like(parameter).copy_(total)
        return metrics

    def _gradients(
        self, parameters: Sequence[Tensor], shares: Sequence[_Job], dropout_seed: int
    ) -> tuple[Sequence[Tensor], Metrics]:
        dropout = self.network.spec.dropout

        def differentiate(job: _Job, index: int) -> tuple[Sequence[Tensor], Metrics]:
            term, piece = job
            features = self._features(
                term.source, piece.observations, term.encode or self._compiled
            )
            if dropout and term.drops_out:
                generator = torch.Generator(self.device).manual_seed(dropout_seed + index)
                draws = torch.rand(features.shape, generator=generator, device=self.device)
                features = features * (draws >= dropout) / (1 - dropout)
            share, metrics = term.loss(self.tensor(piece.members), features)
            gradients = torch.autograd.grad(share, parameters, materialize_grads=True)
            return gradients, {name: value.detach() for name, value in metrics.items()}

        jobs = [(term, piece) for term, share in shares for piece in self._cut(share)]
        results = self._map(differentiate, jobs)
        totals, metrics = next(results)
        totals = [total.detach() for total in totals]
        for gradients, more in results:
            torch._foreach_add_(totals, [gradient.detach() for gradient in gradients])
            metrics |= {name: metrics.get(name, 0) + value for name, value in more.items()}
        return totals, metrics

    def _cut(self, whole: Piece) -> list[Piece]:
        return whole.cut_to(self._micro_batch, in_pairs=self._on_cpu)

    def _with_fallbacks(self, work: Callable[[], _T]) -> _T:
        """Tries again with smaller pieces when memory runs out, and eagerly if compiling fails."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self._micro_batch == 1 and self._frames is None:
                    raise
                if self._micro_batch <= _CUDA_SIZE_STEP:
                    self._frames = None
                self._micro_batch = max(self._micro_batch // 2, 1)
                self._warn(f"out of memory; going on with micro-batches of {self._micro_batch}")
            except RuntimeError as error:
                if not self._compiled:
                    raise
                self._compiled = None
                self._warn(f"torch.compile failed, so training is slower: {str(error)[:300]}")

    def _features(
        self,
        source: Observations | None,
        observations: np.ndarray,
        encode: Encode | None,
    ) -> Tensor:
        distinct, places = np.unique(observations, return_inverse=True)
        step = min(_CPU_SIZE_STEP if self._on_cpu else _CUDA_SIZE_STEP, self._micro_batch)
        padded = np.resize(distinct, -(-len(distinct) // step) * step)
        if source is None and self._frames is not None:
            stacks = self._frames[self.tensor(self._batch.stacks[padded])]
        else:
            stacks = self.tensor((self._batch if source is None else source).stacks_of(padded))
        with autocast(self.device, self.bfloat16):
            features = (encode or self.network.encode)(stacks)
        return features.float().index_select(0, self.tensor(places)).view(*observations.shape, -1)

    def _map(self, work: Callable[[_P, int], _T], pieces: Sequence[_P]) -> Iterator[_T]:
        def checked(piece: _P, index: int) -> _T:
            self._check_stop()
            return work(piece, index)

        def timed(piece: _P, index: int) -> tuple[_T, float]:
            began = time.thread_time()
            return checked(piece, index), time.thread_time() - began

        if not self._spreads_pieces or len(pieces) < 2:
            yield from map(checked, pieces, range(len(pieces)))
            return
        for result, seconds in self._pool.map(timed, pieces, range(len(pieces))):
            self.pool_seconds += seconds
            yield result


def _zeroed(term: Term) -> Term:
    def loss(members: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
        share, metrics = term.loss(members, features)
        return 0 * share, {name: 0 * value for name, value in metrics.items()}

    return term._replace(loss=loss)


def _add_up(
    team: Team, gradients: Sequence[Tensor], metrics: Metrics
) -> tuple[Sequence[Tensor], Metrics]:
    """Sums both over the team, in one exchange."""
    parts = [*gradients, *metrics.values()]
    flat = torch.cat([part.flatten() for part in parts])
    team.add_up(flat)
    sums = flat.split([part.numel() for part in parts])
    shaped = [total.view(part.shape) for total, part in zip(sums, parts, strict=True)]
    return shaped[: len(gradients)], dict(zip(metrics, shaped[len(gradients) :], strict=True))
