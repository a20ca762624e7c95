"""Runs a step of fixed shapes as a CUDA graph, since launching small kernels costs more than they.

A graph repeats kernels on fixed addresses. So whatever varies must be an input, or a tensor that
is changed in place: Python's numbers and branches stay as they were at capture.
"""

import gc
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from levelfleet.core.errors import TaskError
from levelfleet.policies.cuda.recorder import CaptureError, Recorder, Rules
from levelfleet.policies.cuda.streams import PrivateStream, is_urgent

Tensors = dict[str, Tensor]

_VARIABLE = "LEVELFLEET_CAPTURE"
_MOST_GRAPHS = 8
_WARM_UPS = 2
# The second call has new data, and the later ones find a number that has drifted since capture.
_CHECKED_CALLS = (0, 1, 256, 16_384)
_TOLERANCE, _SHARE_OF_OUTLIERS = 0.05, 0.125
_one_at_a_time = threading.RLock()
_fixed_shapes = ContextVar("fixed_shapes", default=False)


def captures(device: torch.device) -> bool:
    """Whether steps on this device take the captured path."""
    choice = os.environ.get(_VARIABLE, "")
    if choice not in ("", "recorder", "eager"):
        raise TaskError(f"{_VARIABLE} is {choice!r}; it may be recorder or eager, or else unset")
    return device.type == "cuda" or bool(choice)


def needs_fixed_shapes() -> bool:
    """Whether this is a step of the captured path, in which no layer may look at its data."""
    return _fixed_shapes.get()


def is_safe_to_capture(network: nn.Module) -> bool:
    """Whether its layers are known to depend on nothing but tensors.

    Those of torch and our own are. Any other class vouches for itself with `is_capturable = True`.
    """
    return all(
        not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
        and "forward" not in vars(layer)
        and (
            type(layer).__module__.startswith(("torch.nn.modules.", "levelfleet."))
            or vars(type(layer)).get("is_capturable", False)
        )
        for layer in network.modules()
    )


def release_memory(device: torch.device) -> None:
    """Gives what torch has cached back to the GPU. That would break a capture under way."""
    if device.type == "cuda":
        with _one_at_a_time:
            torch.cuda.empty_cache()


@dataclass
class _Graph:
    inputs: Tensors
    outputs: Tensors
    launch: Callable[[], None]
    calls: int = 0


class Captured:
    """`step` as a graph where the device allows, and eagerly elsewhere. One thread calls it.

    `state` gives every tensor that the step changes in place. It changes none of its inputs, and
    draws no random numbers. Work goes to the caller's stream, so where other threads use the GPU,
    call it in a `PrivateStream`. A pinned input must stay as it is until that stream has read it.
    """

    def __init__(
        self,
        step: Callable[[Tensors], Tensors],
        *,
        name: str,
        device: torch.device,
        warn: Callable[[str], None],
        state: Callable[[], Iterable[Tensor]] = lambda: (),
    ) -> None:
        self._step, self._name, self._device, self._warn = step, name, device, warn
        self._state = state
        self._has_fixed_shapes = captures(device)
        self._tries = self._has_fixed_shapes and os.environ.get(_VARIABLE) != "eager"
        self.graphs: dict[Hashable, _Graph] = {}
        """By the shapes of their inputs. Once it is cleared, the next call captures anew."""
        self._addresses: list[int] = []
        self._private: PrivateStream | None = None

    def give_up(self, reason: str) -> None:
        """Runs eagerly from now on, and says so."""
        if self._tries:
            self._warn(f"{self._name} is not captured, so it runs more slowly: {reason}")
        self._tries = False
        self.graphs.clear()

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """The outputs are valid until the next call."""
        if self._tries and (outputs := self._launched(inputs)) is not None:
            return outputs
        moved = {name: each.to(self._device, non_blocking=True) for name, each in inputs.items()}
        return self._run(moved)

    def _run(self, inputs: Tensors) -> Tensors:
        token = _fixed_shapes.set(self._has_fixed_shapes)
        try:
            # Otherwise every job's backward pass would queue on autograd's one thread for a GPU.
            with torch.autograd.set_multithreading_enabled(False):
                return self._step(dict(inputs))
        finally:
            _fixed_shapes.reset(token)

    def _launched(self, inputs: Mapping[str, Tensor]) -> Tensors | None:
        state = list(self._state())
        if (addresses := _addresses(state)) != self._addresses:
            self.graphs.clear()  # they would go on with the old memory
            self._addresses = addresses
        signature = tuple((name, each.shape, each.dtype) for name, each in inputs.items())
        if (graph := self.graphs.get(signature)) is None and len(self.graphs) == _MOST_GRAPHS:
            return None
        if graph:
            for name, each in inputs.items():
                graph.inputs[name].copy_(each, non_blocking=True)
            if graph.calls not in _CHECKED_CALLS:
                graph.calls += 1
                graph.launch()
                return graph.outputs
        before = [each.detach().clone() for each in state]
        try:
            graph = graph or self._capture(inputs, state, before)
            self._launch_and_check(graph, state, before)
        except torch.OutOfMemoryError:
            _restore(state, before)
            self.graphs.clear()
            raise
        except RuntimeError as error:
            _restore(state, before)
            self.give_up(str(error)[:300])
            return None
        release_memory(self._device)  # what the eager step took, which a graph never uses
        self.graphs[signature] = graph
        graph.calls += 1
        return graph.outputs

    def _capture(
        self, given: Mapping[str, Tensor], state: Sequence[Tensor], before: Sequence[Tensor]
    ) -> _Graph:
        inputs = {name: each.to(self._device, copy=True) for name, each in given.items()}
        # A stream has one cuBLAS workspace, which its graphs share and which goes with any one.
        self._private = self._private or PrivateStream(self._device, urgent=is_urgent(self._device))
        with self._private.entered():
            # Libraries set themselves up at first use, which must not fall within the capture.
            for _ in range(_WARM_UPS):
                self._run(inputs)
            if _addresses(self._state()) != self._addresses:
                raise CaptureError("it replaces its state, where it should change it in place")
            # CUDA recovers badly from a broken capture, so the usual causes are looked for first.
            rules = (Rules if self._device.type == "cuda" else Recorder)(self._device)
            with rules.applied():
                outputs = self._run(inputs)
            if isinstance(rules, Recorder):
                launch = rules.launch
            elif self._private.stream is None:
                raise CaptureError("every CUDA stream is taken")
            else:
                graph = torch.cuda.CUDAGraph()
                with _capturing(graph):
                    outputs = self._run(inputs)
                launch = graph.replay
            _restore(state, before)
        return _Graph(inputs, {name: each.detach() for name, each in outputs.items()}, launch)

    def _launch_and_check(
        self, graph: _Graph, state: Sequence[Tensor], before: Sequence[Tensor]
    ) -> None:
        expected = {name: each.detach().clone() for name, each in self._run(graph.inputs).items()}
        after = [each.detach().clone() for each in state]
        _restore(state, before)
        graph.launch()
        if expected.keys() != graph.outputs.keys():
            raise CaptureError("its outputs are no longer those that were captured")
        agree = {name: _agrees(graph.outputs[name], each) for name, each in expected.items()}
        for number, versions in enumerate(zip(state, after, before, strict=True)):
            agree[f"state {number}"] = _agrees(*versions)
        verdicts = torch.stack(list(agree.values())).tolist() if agree else []
        if wrong := [name for name, verdict in zip(agree, verdicts, strict=True) if not verdict]:
            raise CaptureError(f"its graph differs from the eager step, in {', '.join(wrong)}")


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """On the present stream. Unlike `torch.cuda.graph`, it leaves other jobs' streams alone."""
    with _one_at_a_time:
        torch.cuda.current_stream().synchronize()
        torch.cuda.empty_cache()  # a graph has a pool of its own, and cannot use what is cached
        collects = gc.isenabled()
        gc.disable()  # to free another graph from this thread would break the capture
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                yield
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        finally:
            if collects:
                gc.enable()


@torch.no_grad()
def _agrees(got: Tensor, expected: Tensor, before: Tensor | None = None) -> Tensor:
    """State is judged by its change, which is far smaller than itself.

    cuDNN's sums vary from run to run. Adam's first step follows only the gradient's sign, so a few
    values may go the opposite way, as may a few choices between nearly equal actions.
    """
    if expected.is_floating_point():
        size = (expected if before is None else expected - before).float().abs()
        size = size.nan_to_num(0, 0, 0)
        rounding = 4 * torch.finfo(expected.dtype).eps * expected.abs()
        slack = _TOLERANCE * (size + size.mean()) + rounding + (1e-5 if before is None else 0)
        is_close = ((got - expected).abs() <= slack) | (got == expected)
        is_close |= got.isnan() & expected.isnan()
    else:
        is_close = got == expected
    return (~is_close).sum() <= int(_SHARE_OF_OUTLIERS * expected.numel())


@torch.no_grad()
def _restore(state: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    for tensor, copy in zip(state, saved, strict=True):
        tensor.copy_(copy)


def _addresses(tensors: Iterable[Tensor]) -> list[int]:
    return [each.data_ptr() for each in tensors]
