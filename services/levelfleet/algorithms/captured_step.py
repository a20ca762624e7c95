"""A whole optimiser step as one graph: gather, forward, backward, clip and step."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from levelfleet.algorithms.engine import Engine, Metrics, Term, gather
from levelfleet.algorithms.engine.optimizers import clip_and_step, start_moments
from levelfleet.algorithms.samples import Minibatch, Samples
from levelfleet.policies.cuda.capture import Captured, Tensors
from levelfleet.spec.agents import AgentSpec
from levelfleet.spec.schedules import Schedule

Progress = float | Mapping[Schedule, Tensor]
"""The budget's spent share. A graph would freeze it, so there it is each schedule's value."""
Objective = Callable[[Samples, Progress], Term]


def at(schedule: Schedule, progress: Progress) -> float | Tensor:
    return progress[schedule] if isinstance(progress, Mapping) else schedule.at(progress)


class DeviceFrames(NamedTuple):
    """Observations whose numbers are tensors. Without `rows`, the frames are whole stacks."""

    frames: Tensor
    rows: Tensor | None = None

    def stacks_of(self, observations: Tensor) -> Tensor:
        return gather(self.frames, observations if self.rows is None else self.rows[observations])


class CapturedStep:
    """The batch's samples stay in buffers for an update, and a step sends only its row numbers.

    Samples from elsewhere, such as a `ReplayBuffer`, are sent whole. Several learners add up their
    gradients between two graphs. Among a graph's inputs, those that are no column begin with _.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        spec: AgentSpec,
        engine: Engine,
        layers: nn.Module,
    ) -> None:
        self._objective, self._optimizer, self._spec = objective, optimizer, spec
        self._engine, self._layers = engine, layers
        self._schedules = [value for _, value in spec if isinstance(value, Schedule)]
        self._whole: Samples | None = None
        self._held: Tensors = {}
        self._frames: Tensor | None = None
        self._metrics: dict[str, torch.Size] = {}
        capture = partial(
            Captured, name="the update", device=engine.device, warn=engine.warn, state=self._state
        )
        steps = (self._differentiate, self._group_step) if engine.group else (self._whole_step,)
        self.stages = [capture(step) for step in steps]
        self._seed = 0
        if engine.habits.draws:  # so the seed, which a graph would freeze, may be a number
            self.stages[0].give_up("its network draws random numbers")

    def __call__(self, minibatch: Samples, progress: float, seed: int) -> Metrics | None:
        """None if memory ran out, in which case no step has been taken."""
        engine, self._seed = self._engine, seed
        values = np.array([each.at(progress) for each in self._schedules], np.float32)
        try:
            start_moments(self._optimizer)
            schedules = {"_schedules": engine.tensor(values)}
            outputs = self.stages[0](self._inputs(minibatch, seed) | schedules)
        except torch.OutOfMemoryError:
            return None
        if engine.group:
            outputs = self.stages[1](engine.all_reduce(outputs) | schedules)
        # The next launch overwrites them.
        parts = outputs["metrics"].clone().split([each.numel() for each in self._metrics.values()])
        shapes = self._metrics.items()
        return {name: part.view(shape) for (name, shape), part in zip(shapes, parts, strict=True)}

    def release(self) -> None:
        for stage in self.stages:
            stage.graphs.clear()
        self._whole, self._held, self._frames = None, {}, None

    def _inputs(self, minibatch: Samples, seed: int) -> Tensors:
        engine, observations = self._engine, minibatch.observations
        if minibatch.source is None and engine.frames is not None:
            if not isinstance(minibatch, Minibatch):
                minibatch = minibatch.take(np.arange(len(observations)))
            self._hold(minibatch.whole)
            inputs = {"_rows": engine.tensor(minibatch.rows)}
        else:
            inputs = dict(minibatch.columns)
            inputs["_stacks"] = engine.send_stacks(observations, minibatch.source)
            inputs["_numbers"] = engine.tensor(_numbered(observations))
        if (network := engine.network.spec).dropout and not engine.habits.draws:
            width = network.hidden * (1 + (network.critic == "separate"))
            inputs["_noise"] = engine.noise((*observations.shape, width), seed)
        return inputs

    def _hold(self, whole: Samples) -> None:
        if whole is self._whole:
            return
        engine = self._engine
        given = dict(whole.columns)
        given["_numbers"] = engine.tensor(_numbered(whole.observations))
        given["_frame_rows"] = engine.tensor(engine.batch.stacks[whole.observations.ravel()])
        if engine.frames is not self._frames or _layout(given) != _layout(self._held):
            self.release()
            self._frames = engine.frames
            self._held = {name: torch.empty_like(each) for name, each in given.items()}
        for name, each in given.items():
            self._held[name].copy_(each)
        self._whole = whole

    def _state(self) -> Iterator[Tensor]:
        for module in (self._engine.network, self._layers):
            yield from module.parameters()
            yield from module.buffers()
        for parameter, moments in self._optimizer.state.items():
            yield from (each for each in moments.values() if each.device == parameter.device)

    def _whole_step(self, inputs: Tensors) -> Tensors:
        return self._descend(self._differentiate(inputs) | {"_schedules": inputs["_schedules"]})

    def _group_step(self, sums: Tensors) -> Tensors:
        # Clipping works in place, and a captured step must leave its inputs as they are.
        return self._descend({name: each.clone() for name, each in sums.items()})

    def _differentiate(self, inputs: Tensors) -> Tensors:
        if "_rows" in inputs:
            assert self._frames is not None
            source = DeviceFrames(self._frames, self._held["_frame_rows"])
            rows = inputs["_rows"]
            given = {n: each[rows] for n, each in self._held.items() if n != "_frame_rows"}
        else:
            source, given = DeviceFrames(inputs["_stacks"]), inputs
        columns = {name: each for name, each in given.items() if not name.startswith("_")}
        minibatch = Samples(self._engine, given["_numbers"], columns, source)
        term = self._objective(minibatch, self._progress(inputs))
        parameters = self._optimizer.param_groups[0]["params"]
        return self._engine.own_share([term], parameters, inputs.get("_noise", self._seed))

    def _descend(self, inputs: Tensors) -> Tensors:
        sums = {name: each for name, each in inputs.items() if name != "_schedules"}
        metrics = self._engine.set_gradients(self._optimizer.param_groups[0]["params"], sums)
        rate = at(self._spec.learning_rate, self._progress(inputs))
        metrics["grad_norm"] = clip_and_step(self._optimizer, self._spec.max_grad_norm, rate)
        self._optimizer.zero_grad()
        self._metrics = {name: each.shape for name, each in metrics.items()}
        return {"metrics": torch.cat([each.flatten() for each in metrics.values()])}

    def _progress(self, inputs: Tensors) -> Progress:
        return dict(zip(self._schedules, inputs["_schedules"].unbind(), strict=True))


def _numbered(observations: np.ndarray) -> np.ndarray:
    return np.arange(observations.size).reshape(observations.shape)


def _layout(tensors: Tensors) -> dict[str, object]:
    return {name: (each.shape, each.dtype) for name, each in tensors.items()}
