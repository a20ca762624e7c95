"""DQN as in Ape-X (Horgan et al., 2018), with optional macro-actions (Lange and Faisal, 2019).

The policy head gives each action's advantage, so the greedy action is its largest output.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.captured_step import Progress, at
from levelfleet.algorithms.dqn.buffer import ReplayBuffer
from levelfleet.algorithms.dqn.grammar import BestEpisodes, mine
from levelfleet.algorithms.dqn.spec import DQNSpec
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.engine.optimizers import RMSprop, adam
from levelfleet.algorithms.returns import n_step_returns
from levelfleet.algorithms.samples import Samples
from levelfleet.algorithms.steps import Steps
from levelfleet.core.errors import TaskError
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.q_learning import UNDER_WAY, q_values


class DQN(Agent[DQNSpec]):
    is_capturable = True
    experience_depends_on = (*Agent.experience_depends_on, "n_step", "priority_exponent")

    def make_layers(self) -> dict[str, nn.Module]:
        spec, network = self.spec, self.network
        self.buffer = self._new_buffer()
        self._best = BestEpisodes()
        if spec.macros:
            self._define_macros(0, spec.macros.given)
            if replays := self.setup.replays.get(spec.macros.replays or ""):
                for index, episode in enumerate(replays.episodes):
                    self._best.add(episode.raw_return, replays.actions(index).tolist())
                self._mine_macros()
        if spec.n_step > 1 and self.additions.asks_for(
            "next_observations", "next_features", "rewards"
        ):
            self.setup.warn(
                f"your losses see transitions of up to {spec.n_step} steps, with their rewards "
                "summed; for single steps, set algorithm.n_step: 1"
            )
        self._target = deepcopy(network).requires_grad_(False)
        return {"target": self._target}

    def make_optimizers(self) -> dict[str, Optimizer]:
        parameters = self.trained().values()
        if self.spec.optimizer == "adam":
            return {"optimizer": adam(parameters)}
        return {"optimizer": RMSprop(parameters, alpha=0.95, eps=1.5e-7, centered=True)}

    def start_from(self, weights: Arrays) -> None:
        super().start_from(weights)
        self._target.load_weights(weights)

    def state(self) -> Arrays:
        return super().state() | prefixed("best", self._best.state())

    def load_state(self, state: Arrays) -> None:
        super().load_state(state)
        self._best.load_state(under("best", state))

    def experience(self) -> Iterator[Arrays]:
        """As it is when read. Transitions of an update that was cut short are as good as any."""
        return self.buffer.blocks()

    def load_experience(self, chunks: Iterable[Arrays]) -> None:
        buffer = self._new_buffer()
        buffer.load_blocks(chunks)
        self.buffer = buffer

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec, history = self.spec, []
        self._remember(batch)
        if self.buffer.added >= spec.warm_up:
            slots, chances = self.buffer.draw((spec.minibatches, spec.batch), rng)
            drawn = map(self.transitions, slots, chances)
            for step, minibatch in enumerate(drawn, self.updates * spec.minibatches):
                # The first copy also brings over what the input's statistics have become.
                if step % spec.target_every == 0 or not self.optimizers["optimizer"].state:
                    self._target.load_state_dict(self.network.state_dict())
                history.append(self.minimise(self.objective, minibatch, progress, rng))
            errors = torch.cat([metrics.pop("errors") for metrics in history])
            self.buffer.prioritise(slots.ravel(), errors.nan_to_num().cpu().numpy())
        if (macros := spec.macros) and macros.mined and not macros.replays:
            self._best.observe(batch)
            if (self.updates + 1) * spec.minibatches % macros.every < spec.minibatches:
                self._mine_macros()
        sizes = {"replay_size": len(self.buffer), "replay_megabytes": self.buffer.frame_bytes / 1e6}
        return {**averaged(history), **sizes}

    def transitions(self, slots: np.ndarray, chances: np.ndarray) -> Samples:
        """Each has two observations: where it begins, and where it ends."""
        buffer = self.buffer
        arrays = {n: buffer.columns[n][slots] for n in ("choices", "returns", "discounts")}
        arrays["rarities"] = (chances.min() / chances).astype(np.float32)
        columns = {name: self.engine.tensor(array) for name, array in arrays.items()}
        return Samples(self.engine, 2 * slots[:, None] + np.arange(2), columns, buffer)

    def steps_of(self, terms: Sequence[Term], minibatch: Samples | None) -> Steps:
        if minibatch is None or minibatch.source is not self.buffer:
            return super().steps_of(terms, minibatch)
        ended, (own, ends) = minibatch["discounts"] == 0, minibatch.observations.T
        columns = {"actions": minibatch["choices"], "rewards": minibatch["returns"]}
        columns |= {"dones": ended, "terminated": ended}
        return Steps(own, np.where(ended.cpu().numpy(), own, ends), columns, source=self.buffer)

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        q = q_values(self.network, *self.network.heads(features), self.spec.dueling)
        return q, q.amax(dim=1)

    def targets(self, transitions: Samples) -> Tensor:
        def next_q(network: ActorCritic) -> Tensor:
            def head(indices: Tensor, features: Tensor) -> Tensor:
                return q_values(network, *network.heads(features), self.spec.dueling)

            ends = transitions.observations[:, 1]
            return self.engine.evaluate(ends, head, transitions.source, network.encode)

        judged = next_q(self._target)
        best = (next_q(self.network) if self.spec.double else judged).argmax(dim=1, keepdim=True)
        return transitions["returns"] + transitions["discounts"] * judged.gather(1, best)[:, 0]

    def objective(self, transitions: Samples, progress: Progress) -> Term:
        targets, choices = self.targets(transitions), transitions["choices"]
        weights = transitions["rarities"] ** at(self.spec.importance_exponent, progress)
        size = len(targets)

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            q = q_values(self.network, *self.network.heads(features), self.spec.dueling)
            taken = q.gather(1, choices[indices, None])[:, 0]
            errors = targets[indices] - taken
            bounded = errors.clamp(-huber, huber) if (huber := self.spec.huber) else errors
            share = (weights[indices] * bounded * (errors - 0.5 * bounded)).sum() / size
            # As a metric, each error is gathered from whichever thread or learner met it.
            placed = errors.new_zeros(size).index_put((indices,), errors.detach())
            return share, {"q_loss": share, "q": taken.sum() / size, "errors": placed}

        return Term(transitions.observations[:, 0], loss, transitions.source)

    def _new_buffer(self) -> ReplayBuffer:
        spec, spaces, depth = self.spec, self.network.spaces, self.network.frame_stack
        return ReplayBuffer(spec.capacity, spaces, depth, spec.priority_exponent)

    def _remember(self, batch: Batch) -> None:
        """Every step as an n-step transition, and each macro as one of the length that it ran."""
        spec, actions, rewards = self.spec, batch["actions"], self.rewards(batch)
        envs, times = (index.ravel() for index in np.indices(actions.shape))
        choices, lengths = actions.ravel(), np.full(actions.size, spec.n_step)
        if macros := self._macros_played(batch):
            columns = zip((envs, times, choices, lengths), np.transpose(macros), strict=True)
            envs, times, choices, lengths = map(np.concatenate, columns)
        returns, spans = n_step_returns(rewards, batch.continues, envs, times, lengths, spec.gamma)
        last = envs, times + spans - 1
        after, is_open = batch.observations[:, 1:].copy(), batch.continues
        if spec.bootstrap_time_limits:
            after[batch["truncated"]] = batch.final_observations
            is_open = is_open | (batch["truncated"] & ~batch["life_lost"])
        discounts = spec.gamma**spans * is_open[last]
        # First priorities come from the values that the actors saw. They saw none after the end.
        beyond = batch["values"][envs, (times + spans).clip(max=actions.shape[1] - 1)]
        errors = returns + discounts * beyond - batch["choice_values"][envs, times]
        observations = np.stack([batch.observations[envs, times], after[last]], axis=1)
        self.buffer.add(
            batch, observations, choices, returns, discounts, errors, self.engine.spread
        )

    def _macros_played(self, batch: Batch) -> list[tuple[int, int, int, int]]:
        """(env, time, choice, length). One that was mined anew since it was played is left out."""
        if not self.network.macros:
            return []
        count, runs, found = self.network.spaces.actions, self.network.macros.runs(), []
        actions, choices = batch["actions"], np.pad(batch["choices"], ((0, 0), (0, 1)))
        for env, time in np.argwhere((choices >= count) & (choices < count + len(runs))).tolist():
            length = 1 + int((choices[env, time + 1 :] != UNDER_WAY).argmax())
            played = actions[env, time : time + length].tolist()
            if played == runs[choices[env, time] - count][:length]:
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
            self.buffer.forget(self.network.spaces.actions + number)
            if target := getattr(self, "_target", None):
                target.macros.define(number, run)

    def _define_macros(self, begin: int, runs: Sequence[Sequence[int]]) -> None:
        assert self.network.macros
        for number, run in enumerate(runs, begin):
            if max(run) >= (count := self.network.spaces.actions):
                raise TaskError(f"algorithm.macros: this game has no action {count} or above")
            self.network.macros.define(number, run)
