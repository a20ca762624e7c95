"""One pass of the encoder over a whole minibatch, made in pieces by several threads.

For BatchNorm the pieces go in step. They pool their sums at each such layer, in both directions,
so the result is that of one plain pass. As ever, its bits depend on the pieces and not on threads.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor, wait
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

from levelfleet.core.errors import TaskError

MOST_PIECES = 32
"""Of a pass in step, each of which takes a thread to wait in."""

Map = Callable[[Callable[[Any, int], Any], Sequence[Any]], Iterable[Any]]
"""Calls a function with each item and its place, and keeps their order."""


def joined(parts: Sequence[Tensor], parameters: Sequence[Tensor], spread: Map) -> Tensor:
    """`torch.cat`, but the way from each part back to the parameters is spread over threads."""
    if not parts[0].requires_grad:
        return torch.cat(list(parts))
    return _Joined.apply(parts, spread, *parameters)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parts: list[Tensor], spread: Map, *parameters: Tensor) -> Tensor:
        context.given = parts, spread, parameters
        return torch.cat(parts)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts, spread, parameters = context.given

        def back(its_gradient: Tensor, place: int) -> Sequence[Tensor | None]:
            return torch.autograd.grad(parts[place], parameters, its_gradient, allow_unused=True)

        totals: list[Tensor | None] = [None] * len(parameters)
        for gradients in spread(back, gradient.split([len(part) for part in parts])):
            pairs = zip(totals, gradients, strict=True)
            totals = [b if a is None else a if b is None else a + b for a, b in pairs]
        return None, None, *totals


class Lockstep:
    """Pieces that can wait for each other. Each has a thread, but only `threads` work at once."""

    def __init__(
        self, pieces: int, threads: int, pool: Executor, note_seconds: Callable[[float], None]
    ) -> None:
        self._pool, self._note_seconds = pool, note_seconds
        self._turns = threading.Semaphore(threads)
        self._barrier = threading.Barrier(pieces)
        self._given: list[Any] = [None] * pieces
        self._result: Any = None

    def map(self, work: Callable[[Any, int], Any], items: Sequence[Any]) -> list[Any]:
        def run(place: int) -> tuple[Any, float]:
            began = time.thread_time()
            with self._turns:
                try:
                    result = work(items[place], place)
                    self.meet(place, "the end", None, len)
                except BaseException:
                    self._barrier.abort()
                    raise
            return result, time.thread_time() - began

        futures = [self._pool.submit(run, place) for place in range(len(items))]
        wait(futures)
        for error in filter(None, (future.exception() for future in futures)):
            if not isinstance(error, threading.BrokenBarrierError):
                raise error
        results, seconds = zip(*(future.result() for future in futures), strict=True)
        self._note_seconds(sum(seconds))
        return list(results)

    def meet(self, place: int, where: Hashable, value: Any, combine: Callable[[Any], Any]) -> Any:
        """What the first piece's `combine` makes of all their values."""
        self._given[place] = where, value
        self._turns.release()
        try:
            self._barrier.wait()
            if place == 0:
                places, values = zip(*self._given, strict=True)
                if len(set(places)) > 1:
                    raise TaskError(
                        "which BatchNorm layers the network runs depends on its input, so a "
                        "minibatch cannot be cut up; set resources.micro_batch to its size"
                    )
                self._result = combine(values)
            self._barrier.wait()
            return self._result
        finally:
            self._turns.acquire()


class SharedNorms(TorchFunctionMode):
    """Makes BatchNorm, in one piece's thread, take the statistics of all pieces."""

    def __init__(self, network: nn.Module, team: Lockstep, place: int) -> None:
        super().__init__()
        self._team, self._place = team, place
        # The first piece counts the batch, and works out the momentum, for all.
        named = network.named_buffers() if place else ()
        self._counters = {id(each) for name, each in named if name.endswith("num_batches_tracked")}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (Tensor.add_, Tensor.__float__) and id(args[0]) in self._counters:
            return 1.0
        return (self._norm if function is batch_norm else function)(*args, **(kwargs or {}))

    def _norm(
        self,
        inputs: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return batch_norm(inputs, running_mean, running_var, weight, bias, False, momentum, eps)

        def pooled(pieces: Sequence[tuple[int, Tensor, Tensor]]) -> tuple[int, Tensor, Tensor]:
            counts, means, variances = zip(*pieces, strict=True)
            total, each_mean = sum(counts), torch.stack(means).double()
            shares = each_mean.new_tensor(counts)[:, None] / total
            mean = (shares * each_mean).sum(dim=0)
            variance = (shares * (torch.stack(variances) + (each_mean - mean).square())).sum(dim=0)
            mean, variance = mean.to(running_mean.dtype), variance.to(running_var.dtype)
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * total / (total - 1), momentum)
            return total, mean, variance

        def meet(value: Any, combine: Callable[[Any], Any]) -> Any:
            return self._team.meet(self._place, id(running_mean), value, combine)

        # Statistics come in the precision of these, and not in that of the inputs.
        unused = torch.zeros_like(running_mean), torch.zeros_like(running_var)
        own = torch.batch_norm_update_stats(inputs.detach(), *unused, 0.0)
        total, mean, variance = meet((inputs.numel() // inputs.shape[1], *own), pooled)
        weight = torch.ones_like(mean) if weight is None else weight
        return _Norm.apply(inputs, weight, bias, mean, variance, eps, total, meet)


class _Norm(torch.autograd.Function):
    """BatchNorm of one piece, given the statistics of all `total` values in each channel."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        context.save_for_backward(inputs, weight)
        mean, variance, eps, _, _ = context.rest = rest
        return batch_norm(inputs, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (mean, variance, eps, total, meet) = context.saved_tensors, context.rest
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, inputs, weight, mean, variance, None, None, False, eps, [False, True, True]
        )
        scale = weight * (variance + eps).rsqrt()
        # Each input also moves the mean and the variance, and through them every piece's outputs.
        slope, shift = -scale / total * meet(torch.stack([of_weight, of_bias]), sum)
        of_inputs = batch_norm(inputs, mean, variance, slope, shift, eps=eps)
        of_inputs.addcmul_(gradient, scale.view(-1, *[1] * (inputs.ndim - 2)))
        return of_inputs, of_weight, of_bias if context.needs_input_grad[2] else None, *[None] * 5
