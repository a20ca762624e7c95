"""Takes the acting step for actors that have no GPU, in one batch for all that are waiting."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import numpy as np
import torch

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.unroll import BadUnroll
from levelfleet.policies.inference import Inference, Inputs, split
from levelfleet.policies.policy import Exploration
from levelfleet.training.level_assignment import LevelAssignment
from levelfleet.training.task import Task

_Request = tuple[Inputs, "Future[Arrays]"]


def offers_inference(task: Task, device: torch.device) -> bool:
    """An expert's task is over before a graph for it would pay."""
    spec = task.spec
    if spec.resources.inference != "auto":
        return spec.resources.inference == "learner"
    return device.type == "cuda" and not spec.is_per_level and not spec.algorithm.perturbation


class InferenceServer:
    """It acts with the weights last published. Memory and noise come with each request."""

    def __init__(self, task: Task, device: torch.device, warn: Callable[[str], None]) -> None:
        self._task, self._device, self._warn = task, device, warn
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._inference: Inference | None = None
        self._is_closed = False
        self.published: Arrays = {}
        self._loaded = self.published
        threading.Thread(target=self._serve, name="inference", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._requests.put(None)

    def submit(self, arrays: Arrays) -> "Future[Arrays]":
        if arrays.keys() != set(Inputs._fields):
            raise BadUnroll(f"a step needs {', '.join(Inputs._fields)}")
        answer: Future[Arrays] = Future()
        self._requests.put((Inputs(**arrays), answer))
        if self._is_closed:
            answer.cancel()
        return answer

    def _serve(self) -> None:
        while not self._is_closed:
            waiting = [self._requests.get()]
            with suppress(queue.Empty):
                while True:
                    waiting.append(self._requests.get_nowait())
            self._answer([r for r in waiting if r and r[1].set_running_or_notify_cancel()])

    def _answer(self, requests: list[_Request]) -> None:
        try:
            fitting = []
            for inputs, answer in requests:
                if problem := self._misfit(inputs):
                    answer.set_exception(BadUnroll(problem))
                else:
                    fitting.append((Inputs(*map(np.array, inputs)), answer))
            if parts := [inputs for inputs, _ in fitting]:
                found = split(self._ready().begin(probe_steps=0)(parts), parts)
                for (_, answer), rows in zip(fitting, found, strict=True):
                    answer.set_result(rows)
        except Exception as error:
            for answer in (answer for _, answer in requests if not answer.done()):
                answer.set_exception(error)

    def _ready(self) -> Inference:
        """Made at the first request, as actors with a GPU of their own send none."""
        if self._inference is None:
            policy, spaces = self._task.new_policy(), self._task.layout.spaces
            self._inference = Inference(policy, self._device, self._task.spec.precision, self._warn)
            self._row = Inputs(
                np.zeros((1, policy.frame_stack, *spaces.packed_shape), spaces.frame_dtype),
                np.zeros((1, policy.memory_size), np.float32),
                np.zeros(1, bool),
                policy.draw_noise(policy.rng, (1,), Exploration()),
            )
        if self._loaded is not (published := self.published):
            self._inference.load(LevelAssignment.split_off(published)[1])
            self._loaded = published
        return self._inference

    def _misfit(self, inputs: Inputs) -> str | None:
        self._ready()
        if not 0 < (rows := inputs.first.size) <= self._task.spec.algorithm.envs:
            return f"a step cannot have {rows} slots"
        for name, array, row in zip(Inputs._fields, inputs, self._row, strict=True):
            shape = (rows, *row.shape[1:])
            if array.dtype != row.dtype or array.shape != shape:
                return f"{name} is {array.dtype}{array.shape}, not {row.dtype}{shape}"
        return None
