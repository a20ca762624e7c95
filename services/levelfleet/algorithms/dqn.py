"""DQN as in Ape-X (Horgan et al., 2018), with optional macro-actions (Lange and Faisal, 2019).

The policy head gives each action's advantage, so the greedy action is its largest output.
"""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from levelfleet.algorithms.agent import Agent, adam, averaged
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.grammar import BestEpisodes, mine
from levelfleet.algorithms.replay_memory import ReplayMemory
from levelfleet.algorithms.returns import n_step_returns
from levelfleet.envs.base import Arrays
from levelfleet.errors import TaskError
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.policies.q_learning import UNDER_WAY, q_values
from levelfleet.spec.agents import DQNSpec
from levelfleet.tensor_files import prefixed, under


class DQN(Agent[DQNSpec]):
    """The replay memory is not checkpointed. After a fault, it warms up again."""

    def make_layers(self) -> dict[str, nn.Module]:
        spec, network = self.spec, self.network
        self.memory = ReplayMemory(
            spec.capacity, network.spaces, network.frame_stack, spec.priority_exponent
        )
        self._best = BestEpisodes()
        if spec.macros:
            self._define_macros(0, spec.macros.given)
            if replays := self.replays.get(spec.macros.replays or ""):
                for index, episode in enumerate(replays.episodes):
                    self._best.add(episode.raw_return, replays.actions(index).tolist())
                self._mine_macros()
        self._target = deepcopy(network).requires_grad_(False)
        return {"target": self._target}

    def make_optimizers(self) -> dict[str, Optimizer]:
        parameters = self.trained().values()
        if self.spec.optimizer == "adam":
            return {"optimizer": adam(parameters)}
        return {"optimizer": torch.optim.RMSprop(parameters, alpha=0.95, eps=1.5e-7, centered=True)}

    def start_from(self, weights: Arrays) -> None:
        super().start_from(weights)
        self._target.load_weights(weights)

    def state(self) -> Arrays:
        return super().state() | prefixed("best", self._best.state())

    def load_state(self, state: Arrays) -> None:
        super().load_state(state)
        self._best.load_state(under("best", state))

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Metrics:
        spec, history = self.spec, []
        self._remember(batch)
        if self.memory.added >= spec.warm_up:
            drawn = zip(*self.memory.draw((spec.minibatches, spec.batch), rng), strict=True)
            for step, (slots, chances) in enumerate(drawn, self.updates * spec.minibatches):
                # The first copy also brings over what the input's statistics have become.
                if step % spec.target_every == 0 or not self.optimizers["optimizer"].state:
                    self._target.load_state_dict(self.network.state_dict())
                history.append(self._learn(slots, chances, progress, rng))
        if (macros := spec.macros) and macros.mined and not macros.replays:
            self._best.observe(batch)
            if (self.updates + 1) * spec.minibatches % macros.every < spec.minibatches:
                self._mine_macros()
        sizes = {"replay_size": len(self.memory), "replay_megabytes": self.memory.frame_bytes / 1e6}
        device = self.engine.device
        return averaged(history) | {
            n: torch.tensor(float(v), device=device) for n, v in sizes.items()
        }

    def targets(self, slots: np.ndarray) -> Tensor:
        engine, memory = self.engine, self.memory

        def next_q(network: ActorCritic) -> Tensor:
            def head(members: Tensor, features: Tensor) -> Tensor:
                return q_values(network, features, self.spec.dueling)

            return engine.evaluate(2 * slots + 1, head, memory, network.encode)

        judged = next_q(self._target)
        best = (next_q(self.network) if self.spec.double else judged).argmax(dim=1, keepdim=True)
        beyond = engine.tensor(memory.discounts[slots]) * judged.gather(1, best)[:, 0]
        return engine.tensor(memory.returns[slots]) + beyond

    def _learn(
        self, slots: np.ndarray, chances: np.ndarray, progress: float, rng: np.random.Generator
    ) -> Metrics:
        tensor, size, targets = self.engine.tensor, len(slots), self.targets(slots)
        weights = (chances.min() / chances) ** self.spec.importance_exponent.at(progress)
        weights, choices = tensor(weights.astype(np.float32)), tensor(self.memory.choices[slots])

        def loss(members: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            q = q_values(self.network, features, self.spec.dueling)
            taken = q.gather(1, choices[members, None])[:, 0]
            errors = targets[members] - taken
            share = (weights[members] * 0.5 * errors.square()).sum() / size
            # As a metric, each error is gathered from whichever thread or learner met it.
            placed = errors.new_zeros(size).index_put((members,), errors.detach())
            return share, {"q_loss": share, "q": taken.sum() / size, "errors": placed}

        metrics = self.descend([Term(2 * slots, loss, self.memory)], progress, rng)
        self.memory.prioritise(slots, metrics.pop("errors").nan_to_num().cpu().numpy())
        return metrics

    def _remember(self, batch: Batch) -> None:
        """Every step as an n-step transition, and each macro as one of the length that it ran."""
        spec, actions, rewards = self.spec, batch["actions"], self.rewards(batch)
        envs, times = (index.ravel() for index in np.indices(actions.shape))
        choices, lengths = actions.ravel(), np.full(actions.size, spec.n_step)
        if macros := self._macros_played(batch):
            columns = zip((envs, times, choices, lengths), np.transpose(macros), strict=True)
            envs, times, choices, lengths = map(np.concatenate, columns)
        returns, spans = n_step_returns(rewards, batch.goes_on, envs, times, lengths, spec.gamma)
        last = envs, times + spans - 1
        after, is_open = batch.observations[:, 1:].copy(), batch.goes_on
        if spec.bootstrap_time_limits:
            after[batch["truncated"]] = batch.final_observations
            is_open = is_open | (batch["truncated"] & ~batch["life_lost"])
        discounts = spec.gamma**spans * is_open[last]
        # First priorities come from the values that the actors saw. They saw none after the end.
        beyond = batch["values"][envs, (times + spans).clip(max=actions.shape[1] - 1)]
        errors = returns + discounts * beyond - batch["choice_values"][envs, times]
        observations = np.stack([batch.observations[envs, times], after[last]], axis=1)
        self.memory.add(batch, observations, choices, returns, discounts, errors)

    def _macros_played(self, batch: Batch) -> list[tuple[int, int, int, int]]:
        """(env, time, choice, length). One that was mined anew since it was played is left out."""
        if not self.network.macros:
            return []
        count, runs, found = self.network.spaces.actions, self.network.macros.runs(), []
        actions, choices = batch["actions"], np.pad(batch["choices"], ((0, 0), (0, 1)))
        for env, time in np.argwhere((choices >= count) & (choices < count + len(runs))).tolist():
            length = 1 + int((choices[env, time + 1 :] != UNDER_WAY).argmax())
            if (
                actions[env, time : time + length].tolist()
                == runs[choices[env, time] - count][:length]
            ):
                found.append((env, time, choices[env, time], length))
        return found

    def _mine_macros(self) -> None:
        """A macro that is found again keeps its number, and so its value."""
        macros, table = self.spec.macros, self.network.macros
        assert macros and table
        runs, given = [tuple(run) for run in table.runs()], len(macros.given)
        found = mine(self._best.actions(), len(runs), macros.longest)
        found = [run for run in found if run not in macros.given][: macros.mined]
        free = [n for n in range(given, len(runs)) if runs[n] not in found]
        free.sort(key=lambda number: bool(runs[number]))
        for number, run in zip(free, (run for run in found if run not in runs), strict=False):
            self._define_macros(number, [run])
            self.memory.forget(self.network.spaces.actions + number)
            if target := getattr(self, "_target", None):
                target.macros.define(number, run)

    def _define_macros(self, begin: int, runs: Sequence[Sequence[int]]) -> None:
        assert self.network.macros
        for number, run in enumerate(runs, begin):
            if max(run) >= (count := self.network.spaces.actions):
                raise TaskError(f"algorithm.macros: this game has no action {count} or above")
            self.network.macros.define(number, run)
