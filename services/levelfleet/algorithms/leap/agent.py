"""LEAP's learner. It trains the VAE, freezes it, and then learns distances. It reads no reward."""

from collections.abc import Iterable, Iterator
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.algorithms.agent import averaged
from levelfleet.algorithms.base import BaseAgent, Report, Setup
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine.optimizers import adam
from levelfleet.algorithms.leap.buffer import Episodes, GoalBuffer, relabelled
from levelfleet.algorithms.leap.losses import Losses, Steps, distance_losses, vae_losses
from levelfleet.algorithms.leap.policy import LEAPPolicy
from levelfleet.algorithms.leap.spec import LEAPSpec
from levelfleet.core.errors import TaskError
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.policies.networks.actor_critic import to_array

_ADAM_EPSILON = 1.5e-4
_LARGEST_GRADIENT = 1.0


class LEAP(BaseAgent[LEAPSpec]):
    experience_depends_on = ("relabels",)
    policy: LEAPPolicy

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.buffer, self._episodes = GoalBuffer(self.spec.capacity), Episodes()
        self.target = deepcopy(self.policy.distances).requires_grad_(False)
        # It passes over the network that has no gradient, so one serves both stages.
        self._optimizer = adam(self.policy.parameters(), _ADAM_EPSILON)

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec, vae, steps = self.spec, self.policy.vae, self.steps_in(batch)
        episodes = [
            relabelled(episode, spec.relabels, rng)
            for row, (env, first) in enumerate(zip(batch.envs, batch["first"], strict=True))
            for episode in self._episodes.extend(env, {n: c[row] for n, c in steps.items()}, first)
        ]
        if episodes:
            self.buffer.add({name: np.concatenate([e[name] for e in episodes]) for name in steps})
        is_frozen = bool(vae.is_frozen)
        report: Report = {"stage": 1 + is_frozen, "replay_size": len(self.buffer)}
        report = {**report, "exact_reconstructions": self._reconstructed(steps)}
        if len(self.buffer) < max(spec.warm_up * is_frozen, 1):
            return report
        metrics = self._learn(is_frozen, progress, rng)
        spent = (self.updates + 1) * spec.steps_per_update
        if not is_frozen and spent >= spec.vae_share * self.setup.job.budget:
            vae.is_frozen.fill_(1)  # for good, even if a resume stretches the budget
            self.buffer.prioritise(np.s_[:], 1)
        return {**report, **metrics}

    def steps_in(self, batch: Batch) -> Arrays:
        """Each is [envs, steps, any]. An episode's last step leads to its last observation."""
        before, after = batch.observations[:, :-1], batch.observations[:, 1:].copy()
        is_ended = batch["first"][:, 1:] & ~batch["truncated"]
        after[batch["truncated"]] = batch.final_observations
        after[is_ended] = batch.terminal_observations
        old, new = (self.policy.read(torch.from_numpy(batch.stacks_of(o))) for o in (before, after))
        if not torch.equal(old.layouts, new.layouts):
            raise TaskError(
                "leap needs a layout that stays as it is for a whole episode, under the agent too, "
                f"but channel 0 of the observation of {self.setup.job.env.id} has changed"
            )
        columns = old._asdict() | {"next_cells": new.cells, "next_directions": new.directions}
        steps = {name: c.numpy().reshape(*before.shape, -1) for name, c in columns.items()}
        steps |= {"actions": batch["actions"][..., None], "ended": is_ended[..., None]}
        return {n: c.astype(np.uint8 if n == "layouts" else np.int32) for n, c in steps.items()}

    def start_from(self, weights: Arrays) -> None:
        """It takes only the VAE, and trains that on if it was not yet frozen."""
        self.policy.vae.load_state_dict(
            {n.removeprefix("vae."): torch.tensor(a) for n, a in weights.items() if n[:4] == "vae."}
        )

    def state(self) -> Arrays:
        state = super().state()
        state |= prefixed("target", {n: to_array(t) for n, t in self.target.state_dict().items()})
        for index, moments in self._optimizer.state_dict()["state"].items():
            state |= prefixed(f"optimizer/{index}", {n: to_array(t) for n, t in moments.items()})
        return state

    def load_state(self, state: Arrays) -> None:
        def tensors(prefix: str) -> dict[str, Tensor]:
            return {name: torch.tensor(array) for name, array in under(prefix, state).items()}

        self.policy.load_weights(under("policy", state))
        self.target.load_state_dict(tensors("target"))
        whole = self._optimizer.state_dict()
        moments = {i: tensors(f"optimizer/{i}") for i in whole["param_groups"][0]["params"]}
        self._optimizer.load_state_dict(whole | {"state": {i: m for i, m in moments.items() if m}})

    def experience(self) -> Iterator[Arrays]:
        return self.buffer.chunks()

    def load_experience(self, chunks: Iterable[Arrays]) -> None:
        self.buffer = GoalBuffer.of(self.spec.capacity, chunks)

    def _learn(self, is_frozen: bool, progress: float, rng: np.random.Generator) -> Report:
        spec, history, errors = self.spec, [], []
        pairs, odds = self.buffer.draw((spec.minibatches, spec.batch), spec.priority_exponent, rng)
        codes = rng.integers(2**spec.bits, size=(*pairs.shape, 1))
        drawn = {
            name: self._tensor(c) for name, c in (self.buffer[pairs] | {"codes": codes}).items()
        }
        weights = torch.tensor(odds**-spec.importance_exponent, device=self.setup.device)
        self._optimizer.param_groups[0]["lr"] = spec.learning_rate.at(progress)
        for number in range(spec.minibatches):
            self.setup.check_stop()
            steps = {name: column[number] for name, column in drawn.items()}
            stage = self._distance_losses if is_frozen else self._vae_losses
            losses = stage(steps, self.updates * spec.minibatches + number)
            self._optimizer.zero_grad()
            (weights[number] * losses.total).mean().backward()
            nn.utils.clip_grad_value_(self.policy.parameters(), _LARGEST_GRADIENT)
            self._optimizer.step()
            history.append({name: each.detach().mean() for name, each in losses.metrics.items()})
            errors.append(losses.errors.detach())
        self.buffer.prioritise(pairs.ravel(), to_array(torch.cat(errors).nan_to_num(1, 1, 1)))
        return averaged(history)

    def _vae_losses(self, steps: Steps, number: int) -> Losses:
        spec = self.spec
        phase = number * spec.steps_per_update / spec.minibatches / spec.kl_cycle % 1
        return vae_losses(self.policy.vae, steps, spec.kl_coef * min(2 * phase, 1))

    def _distance_losses(self, steps: Steps, number: int) -> Losses:
        spec, vae, network = self.spec, self.policy.vae, self.policy.distances
        if number % spec.target_every == 0:
            self.target.load_state_dict(network.state_dict())
        delusions = steps["codes"][:, :0]
        if spec.delusion_coef:
            with torch.no_grad():
                delusions = vae.decode(steps["layouts"], vae.codes[steps["codes"]]).argmax(dim=2)
        return distance_losses(network, self.target, steps, delusions, spec.delusion_coef)

    @torch.no_grad()
    def _reconstructed(self, steps: Arrays) -> Tensor:
        """The share of the new frames, before it has learnt from them."""
        layouts, cells = (self._tensor(steps[n]).flatten(0, 1) for n in ("layouts", "next_cells"))
        return (self.policy.vae(layouts, cells)[0].argmax(dim=2) == cells).float().mean()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.setup.device).long()
