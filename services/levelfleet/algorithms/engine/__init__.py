"""The fast path from a batch to a gradient.

The encoder runs once per distinct observation, in micro-batches that fit the CPU's cache. These
run side by side on single-threaded torch, and their gradients are added in a fixed order. So the
result is the exact minibatch gradient, and its bits do not depend on the number of threads.

On the captured path, which a GPU takes, no shape depends on the data: cuts go by position, and
repeats are encoded again. Frames stay on the device as uint8, and nothing waits for a result.

An encoder that has `Habits`, such as BatchNorm or dropout, also gets its samples just as they come.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.algorithms.base import Setup
from levelfleet.algorithms.batch import Batch, Frames
from levelfleet.algorithms.engine.buffers import BufferMoves, move_buffers
from levelfleet.algorithms.engine.joint_passes import MOST_PIECES, Lockstep, SharedNorms, joined
from levelfleet.algorithms.engine.micro_batches import MicroBatch, Numbers, passes_per_micro_batch
from levelfleet.policies.cuda.capture import captures, needs_fixed_shapes, release_memory
from levelfleet.policies.devices import autocast, staging, upload, uses_bfloat16
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.probing import habits_of
from levelfleet.policies.networks.seeding import chance
from levelfleet.spec.networks import Habits

Metrics = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor], tuple[Tensor, Metrics]]
"""(a micro-batch's indices, its features) to its share of the loss and of each metric."""
Encode = Callable[[Tensor], Tensor]
"""From stacks to a row of features for each."""

_CUDA_MICRO_BATCH = 4096
# Each new batch size costs oneDNN or cuDNN a kernel set-up, and memory to keep it.
_CPU_SIZE_STEP, _CUDA_SIZE_STEP = 4, 256
_BYTES_SENT_AT_ONCE = 4 << 20
# Each time limit adds a frame to a batch, and a new buffer would mean a new graph.
_HEADROOM = 1.125
_GRADIENT = "gradient/"
_WHOLE = 1 << 20
_EncodePiece = Callable[[Numbers, int], Tensor]
_Job = tuple["Term", MicroBatch]
_P = TypeVar("_P")
_T = TypeVar("_T")


class Observations(Protocol):
    def stacks_of(self, observations: Numbers) -> Any:
        """From their numbers. It is called from several threads."""


class Term(NamedTuple):
    """A loss over some observations: a flat array of samples, or [rows, steps] of trajectories."""

    observations: Numbers
    loss: Loss
    source: Observations | None = None
    """By default, the batch."""
    encode: Encode | None = None
    """By default, the network's."""
    drops_out: bool = True
    is_whole: bool = False
    """If so, its loss is called once, with all its indices in order and all their features."""

    def times(self, weight: float, metrics_too: bool = False) -> "Term":
        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            share, metrics = self.loss(indices, features)
            return weight * share, {n: weight * m if metrics_too else m for n, m in metrics.items()}

        return self._replace(loss=loss)


class Engine:
    def __init__(self, network: ActorCritic, setup: Setup) -> None:
        device, threads, micro_batch = setup.device, setup.threads, setup.job.resources.micro_batch
        self.network, self.device = network.to(device), device
        self.bfloat16 = uses_bfloat16(setup.job.precision, device)
        self.captures = captures(device)
        self._on_cpu = device.type == "cpu"
        self._micro_batch = micro_batch if self._on_cpu else max(micro_batch, _CUDA_MICRO_BATCH)
        self.habits = habits_of(network)
        self._is_spread = self._on_cpu and not (self.captures or self.habits.is_indivisible)
        is_tuned = self._is_spread and not self.habits.needs_whole_minibatch
        self._passes = passes_per_micro_batch(network) if is_tuned else 1
        self.group, self.check_stop, self.warn = setup.group, setup.check_stop, setup.warn
        self.frames: Tensor | None = None
        """The batch's, pooled and on the device. It is one buffer for as long as they fit in it."""
        self._holds_frames = self.captures or not self._on_cpu or network.spec.pool > 1
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "gradient", torch.set_num_threads, (1,))
        self._lockstep_pool = ThreadPoolExecutor(MOST_PIECES, "piece", torch.set_num_threads, (1,))
        self.pool_seconds = 0.0
        """CPU time spent by threads other than the caller's."""

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._lockstep_pool.shutdown(cancel_futures=True)
        self.frames = None
        release_memory(self.device)  # other jobs may share this GPU

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        return array if isinstance(array, Tensor) else upload(array, self.device)

    def load(self, batch: Batch) -> None:
        """Makes this the batch that observation numbers refer to."""
        self.batch = batch
        try:
            if self._holds_frames:
                self._send_frames(batch.frames)
        except torch.OutOfMemoryError:
            self.frames = None  # so each micro-batch brings its own

    def send_stacks(self, observations: np.ndarray, source: Observations | None) -> Tensor:
        """A flat row of them. A source may have to unpack them, so all threads take part."""
        parts = np.array_split(observations.ravel(), min(self._threads, observations.size))
        stacks = self.spread((self.batch if source is None else source).stacks_of, parts)
        return torch.cat([self.tensor(each) for each in stacks])

    def noise(self, shape: Sequence[int], seed: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.rand(tuple(shape), generator=generator, device=self.device)

    def spread(self, work: Callable[[_P], _T], items: Sequence[_P]) -> Iterator[_T]:
        """`map` on the threads. They are on no job's stream, so they must leave a GPU alone."""

        def timed(item: _P) -> tuple[_T, float]:
            began = time.thread_time()
            return work(item), time.thread_time() - began

        if self._threads < 2 or len(items) < 2:
            yield from map(work, items)
            return
        for result, seconds in self._pool.map(timed, items):
            self.pool_seconds += seconds
            yield result

    def values(self, observations: np.ndarray) -> Tensor:
        """A reactive network's present values of a flat array of observations."""
        return self.evaluate(observations, lambda _, features: self.network.heads(features)[1])

    def evaluate(
        self,
        observations: Numbers,
        head: Callable[[Tensor, Tensor], Tensor] = lambda indices, features: features,
        source: Observations | None = None,
        encode: Encode | None = None,
    ) -> Tensor:
        """`head(indices, their features)` of them all, in order, in eval mode, with no gradient."""

        def encode_piece(needed: Numbers, place: int) -> Tensor:
            return self._encode(source, needed, encode)

        @torch.no_grad()
        def of_one(micro_batch: MicroBatch, index: int) -> Tensor:
            features = self._features(micro_batch.observations, partial(self._pass, encode_piece))
            return head(self.tensor(micro_batch.indices), features)

        def of_all() -> Tensor:
            micro_batches = self._cut(MicroBatch.whole(observations), encode, self.captures)
            results = torch.cat(list(self._map(of_one, micro_batches)))
            if self.captures:
                return results
            order = np.concatenate([each.indices for each in micro_batches]).argsort()
            return results[self.tensor(order)]

        with self.network.in_mode(training=False):
            return self._with_fallbacks(of_all)

    def backward(
        self,
        terms: Sequence[Term],
        rng: np.random.Generator,
        parameters: Sequence[Tensor] = (),
        training: bool = True,
    ) -> Metrics:
        """Sets each parameter's gradient to that of the terms' sum, and returns their metrics."""
        parameters = parameters or [p for p in self.network.parameters() if p.requires_grad]
        share = partial(self.own_share, terms, parameters, self.dropout_seed(rng), training)
        return self.set_gradients(parameters, self.all_reduce(self._with_fallbacks(share)))

    def dropout_seed(self, rng: np.random.Generator) -> int:
        return int(rng.integers(2**62)) + ((self.group.rank if self.group else 0) << 32)

    def all_reduce(self, shares: Metrics) -> Metrics:
        """Sums them over the group, in one exchange."""
        if not self.group:
            return shares
        flat = torch.cat([share.flatten() for share in shares.values()])
        self.group.all_reduce(flat)
        sums = zip(shares.items(), flat.split([s.numel() for s in shares.values()]), strict=True)
        return {name: total.view(share.shape) for (name, share), total in sums}

    def own_share(
        self,
        terms: Sequence[Term],
        parameters: Sequence[Tensor],
        noise: int | Tensor,
        training: bool = True,
    ) -> Metrics:
        """This learner's part of each gradient and metric. Dropout takes a seed, or its draws."""
        habits = self.habits if training else Habits(is_indivisible=self.habits.is_indivisible)
        dropout, seed = self.network.spec.dropout, 0 if isinstance(noise, Tensor) else noise

        def differentiate(job: _Job, index: int) -> tuple[Sequence[Tensor], Metrics]:
            term, (indices, observations) = job

            def encode(needed: Numbers, place: int) -> Tensor:
                with chance(habits, self.device, seed, index, place + 1):
                    return self._encode(term.source, needed, term.encode)

            passes = partial(self._joint_pass, habits, parameters) if term.is_whole else self._pass
            features = self._features(observations, partial(passes, encode), habits.is_plain)
            if dropout and term.drops_out:
                features, illegal = self.network.split_masks(features)
                if isinstance(noise, Tensor):
                    draws = noise[indices].flatten()[: features.numel()].view(features.shape)
                else:
                    draws = self.noise(features.shape, noise + index)
                features = features * (draws >= dropout) / (1 - dropout)
                features = features if illegal is None else torch.cat([features, illegal], dim=-1)
            with chance(habits, self.device, seed, index, 0):
                share, metrics = term.loss(self.tensor(indices), features)
            gradients = torch.autograd.grad(share, parameters, materialize_grads=True)
            return gradients, {name: value.detach() for name, value in metrics.items()}

        jobs = list(self._own_jobs(terms, habits))
        cut = self._map(differentiate, [job for job in jobs if not job[0].is_whole])
        # These take the threads themselves. Their numbers are the same with any number of learners.
        whole = map(differentiate, (j for j in jobs if j[0].is_whole), count(_WHOLE))
        moves = BufferMoves(self.network if habits.needs_whole_minibatch else nn.Module())
        with self.network.in_mode(training), moves.undone_on_failure():
            results = chain(cut, whole)
            first, metrics = next(results)
            totals = _apart([gradient.detach() for gradient in first])
            for gradients, more in results:
                torch._foreach_add_(totals, [gradient.detach() for gradient in gradients])
                metrics |= {name: metrics.get(name, 0) + value for name, value in more.items()}
        if self.group:
            metrics |= moves.take_back(1 / self.group.size)
        return {f"{_GRADIENT}{number}": total for number, total in enumerate(totals)} | metrics

    def set_gradients(self, parameters: Sequence[Tensor], sums: Metrics) -> Metrics:
        """From what `own_share` gives, summed. It returns the rest, which are the metrics."""
        for number, parameter in enumerate(parameters):
            total = sums[f"{_GRADIENT}{number}"]
            # Fused optimisers walk a parameter and its gradient in memory order.
            same_layout = total.stride() == parameter.stride()
            parameter.grad = total if same_layout else torch.empty_like(parameter).copy_(total)
        rest = {name: each for name, each in sums.items() if not name.startswith(_GRADIENT)}
        return move_buffers(self.network, rest)

    def _own_jobs(self, terms: Sequence[Term], habits: Habits) -> Iterator[_Job]:
        rank, size = (self.group.rank, self.group.size) if self.group else (0, 1)
        by_position = self.captures or not habits.is_plain
        for term in terms:
            whole, learners = MicroBatch.whole(term.observations), 1 if term.is_whole else size
            shares = whole.split(learners) if by_position else whole.cut(learners)
            # Where there are fewer shares than learners, the spare ones add zeros.
            ours = term if rank < len(shares) else term.times(0, metrics_too=True)
            share = shares[rank % len(shares)]
            if term.is_whole or habits.needs_whole_minibatch:
                yield ours._replace(is_whole=True), share
            else:
                yield from ((ours, each) for each in self._cut(share, term.encode, by_position))

    def _send_frames(self, frames: Frames) -> None:
        """Threads copy parts to pinned memory, while those before are on their way to a GPU."""
        size = max(_BYTES_SENT_AT_ONCE // (math.prod(frames.shape) * frames.dtype.itemsize), 1)

        def stage(begin: int) -> Tensor:
            rows = np.arange(begin, min(begin + size, len(frames)))
            staged = staging((len(rows), *frames.shape), frames.dtype, self.device)
            frames.gather(rows, staged.numpy())
            return self.network.shrink(staged) if self._on_cpu else staged

        begins = range(0, len(frames), size)
        for begin, staged in zip(begins, self.spread(stage, begins), strict=True):
            part = self.network.shrink(staged.to(self.device, non_blocking=True))
            if self.frames is None or len(self.frames) < len(frames):
                shape = (int(_HEADROOM * len(frames)), *part.shape[1:])
                self.frames = torch.empty(shape, dtype=part.dtype, device=self.device)
            self.frames[begin : begin + len(part)] = part

    def _cut(self, whole: MicroBatch, encode: Encode | None, by_position: bool) -> list[MicroBatch]:
        size = self._micro_batch * (1 if encode else self._passes)
        if by_position:
            return whole.split(-(-math.prod(whole.observations.shape) // size))
        return whole.cut_to(size)

    def _with_fallbacks(self, work: Callable[[], _T]) -> _T:
        """Tries again with smaller micro-batches when memory runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if needs_fixed_shapes() or (self._micro_batch == 1 and self.frames is None):
                    raise
                if self._micro_batch <= _CUDA_SIZE_STEP:
                    self.frames, self._holds_frames = None, False
                self._micro_batch = max(self._micro_batch // 2, 1)
                self.warn(f"out of memory; going on with micro-batches of {self._micro_batch}")

    def _features(
        self, observations: Numbers, encode_all: Callable[[Numbers], Tensor], is_plain: bool = True
    ) -> Tensor:
        """Only for a plain pass are repeats left out, and the rest padded to a usual size."""
        needed, places = observations.reshape(-1), None
        wanted = len(needed)
        if isinstance(needed, np.ndarray) and is_plain:
            if not (self.captures or (needed[1:] > needed[:-1]).all()):
                needed, places = np.unique(needed, return_inverse=True)
            step = min(_CPU_SIZE_STEP if self._on_cpu else _CUDA_SIZE_STEP, self._micro_batch)
            needed = np.resize(needed, -(-len(needed) // step) * step)
        features = encode_all(needed)
        if places is not None:
            features = features.index_select(0, self.tensor(places))
        elif len(features) > wanted:
            features = features[:wanted]
        return features.reshape(*observations.shape, -1)

    def _pass(self, encode: _EncodePiece, needed: Numbers) -> Tensor:
        size = self._micro_batch if self._passes > 1 else len(needed)
        begins = enumerate(range(0, len(needed), size))
        parts = [encode(needed[begin : begin + size], place) for place, begin in begins]
        return torch.cat(parts) if parts[1:] else parts[0]

    def _joint_pass(
        self, habits: Habits, parameters: Sequence[Tensor], encode: _EncodePiece, needed: Numbers
    ) -> Tensor:
        """The threads share it, forward and backward, and yet it gives one tensor."""
        self._check_stop()
        if not self._is_spread or len(needed) <= self._micro_batch:
            return encode(needed, 0)
        if not habits.has_batch_norm:
            pieces = np.split(needed, range(self._micro_batch, len(needed), self._micro_batch))
            return joined(list(self._map(encode, pieces)), parameters, self._map)
        pieces = np.array_split(needed, min(-(-len(needed) // self._micro_batch), MOST_PIECES))
        team = Lockstep(len(pieces), self._threads, self._lockstep_pool, self._count_seconds)

        def encode_in_step(piece: Numbers, place: int) -> Tensor:
            with SharedNorms(self.network, team, place):
                return encode(piece, place)

        return joined(team.map(encode_in_step, pieces), parameters, team.map)

    def _encode(
        self, source: Observations | None, observations: Numbers, encode: Encode | None
    ) -> Tensor:
        if source is None and self.frames is not None:
            stacks = gather(self.frames, self.tensor(self.batch.stacks[observations]))
        else:
            stacks = self.tensor((self.batch if source is None else source).stacks_of(observations))
        with autocast(self.device, self.bfloat16):
            return (encode or self.network.encode)(stacks).float()

    def _map(self, work: Callable[[_P, int], _T], items: Sequence[_P]) -> Iterator[_T]:
        def checked(index: int) -> _T:
            self._check_stop()
            return work(items[index], index)

        return (self.spread if self._is_spread else map)(checked, range(len(items)))

    def _check_stop(self) -> None:
        if not needs_fixed_shapes():  # a stop must not fall within a capture
            self.check_stop()

    def _count_seconds(self, seconds: float) -> None:
        self.pool_seconds += seconds


def gather(frames: Tensor, rows: Tensor) -> Tensor:
    return frames.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _apart(gradients: list[Tensor]) -> list[Tensor]:
    """Safe to change in place. Autograd gives `a + b` one tensor for both, and may expand one."""
    seen = set()
    for number, gradient in enumerate(gradients):
        if (memory := gradient.untyped_storage().data_ptr()) in seen or 0 in gradient.stride():
            gradients[number] = gradient.clone(memory_format=torch.contiguous_format)
        seen.add(memory)
    return gradients
