"""Neural Episodic Control (Pritzel et al., 2017).

An update turns its batch into n-step returns, trains the encoder on replayed ones, and then writes
the batch to the tables, under the keys that the actors will compute.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch, HeldFrames
from levelfleet.algorithms.dqn.buffer import ReplayBuffer
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.nec.spec import NECSpec
from levelfleet.algorithms.nec.tables import Tables
from levelfleet.algorithms.nec.writer import Writer
from levelfleet.algorithms.returns import n_step_returns
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.masks import frames_in

_AT_ONCE = 256


class NEC(Agent[NECSpec]):
    experience_depends_on = (*Agent.experience_depends_on, "n_step")

    def make_layers(self) -> dict[str, nn.Module]:
        self.tables = Tables.added_to(self.network, dict(self.spec))
        self.writer, self.buffer = Writer(self.tables), self._new_buffer()
        return {"writer": self.writer}

    def experience(self) -> Iterator[Arrays]:
        return self.buffer.blocks()

    def load_experience(self, chunks: Iterable[Arrays]) -> None:
        buffer = self._new_buffer()
        buffer.load_blocks(chunks)
        self.buffer = buffer

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec, seen, history = self.spec, batch.observations[:, :-1].ravel(), []
        self._returns, unused = self.returns(batch), np.zeros(len(seen))
        # A return is never computed again, so a step leads nowhere, and has no priority.
        columns = batch["actions"].ravel(), self._returns, unused, unused
        self.buffer.add(batch, np.stack([seen, seen], axis=1), *columns, self.engine.spread)
        for _ in range(spec.minibatches if self.tables.sizes.any() else 0):
            term = self.objective(rng.integers(len(self.buffer), size=spec.batch))
            history.append(metrics := self.descend([term], progress, rng))
            touched = metrics.pop("places"), metrics.pop("row_gradients")
            self.writer.descend(self.tables, *touched, spec.learning_rate.at(progress))
        sizes = {"replay_size": len(self.buffer), "replay_megabytes": self.buffer.frame_bytes / 1e6}
        return {**averaged(history), **sizes}

    def finish_batch(self, batch: Batch, progress: float) -> Report:
        report = super().finish_batch(batch, progress)  # it may rescale the input, and so the keys
        seen, actions = batch.observations[:, :-1].ravel(), batch["actions"].ravel()
        keys = self.engine.evaluate(seen, lambda _, features: self._keys(features))
        parts = np.split(seen, range(_AT_ONCE, len(seen), _AT_ONCE))
        digests = np.concatenate([self._digests(batch.stacks_of(part)) for part in parts])
        for action in np.unique(actions).tolist():
            steps = np.flatnonzero(actions == action)
            columns = digests[steps], keys[self.engine.tensor(steps)], self._returns[steps]
            self.writer.write(self.tables, action, *columns, self.spec.table_rate)
        value, rows = self._values(batch.observations[:4, -1]).mean(), self.tables.sizes.sum()
        return {**report, "value": value, "table_rows": int(rows)}

    def returns(self, batch: Batch) -> np.ndarray:
        """Of each step, env by env. They bootstrap from the max Q that the actors recorded."""
        spec, rewards, is_open = self.spec, self.rewards(batch), batch.continues
        last = self._values(batch.observations[:, -1]).cpu().numpy()
        beyond = np.column_stack([batch["values"][:, 1:], last])
        if spec.bootstrap_time_limits and (cut := batch["truncated"]).any():
            beyond[cut] = self._values(batch.final_observations).cpu().numpy()
            is_open = is_open | (cut & ~batch["life_lost"])
        envs, times = (index.ravel() for index in np.indices(rewards.shape))
        lengths = np.full(rewards.size, min(spec.n_step, spec.rollout))
        sums, spans = n_step_returns(rewards, batch.continues, envs, times, lengths, spec.gamma)
        return sums + spec.gamma**spans * np.where(is_open, beyond, 0)[envs, times + spans - 1]

    def objective(self, slots: np.ndarray) -> Term:
        """The squared error of Q on these replayed steps. Its metrics hold the rows' gradients."""
        stacks, columns, tables = self.buffer.stacks_of(2 * slots), self.buffer.columns, self.tables
        returns, digests = self.engine.tensor(columns["returns"][slots]), self._digests(stacks)

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            queries = self._keys(features)
            places, counts = self._neighbours(queries, columns["choices"][slots], digests)
            keys, values = (each.requires_grad_() for each in tables.read(places))
            q = tables.weigh(queries, keys, values, counts)
            error = 0.5 * ((q - returns).square() * counts.any(dim=1)).mean()
            of_keys, of_values = torch.autograd.grad(error, (keys, values), retain_graph=True)
            gradients = torch.cat([of_keys, of_values[..., None]], dim=2)
            rows = {"places": places[counts], "row_gradients": gradients[counts]}
            return error, {"q_loss": error, "q": q.mean(), **rows}

        return Term(np.arange(len(slots)), loss, HeldFrames.of_stacks(stacks), is_whole=True)

    def _neighbours(
        self, queries: Tensor, actions: np.ndarray, digests: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Their places, and which count. A state's own row does not: it would take all weight."""
        tables, tensor = self.tables, self.engine.tensor
        rows = queries.new_empty(len(actions), tables.neighbours + 1, dtype=torch.int64)
        for action in np.unique(actions).tolist():
            for steps in tensor(np.flatnonzero(actions == action)).split(_AT_ONCE):
                rows[steps] = tables.nearest(action, queries.detach()[steps], spare=1)
        chosen = tensor(actions)[:, None]
        places = tables.places(chosen, rows)
        is_other = tables.digests.view(-1)[places] != tensor(digests)[:, None]
        counts = is_other & (rows < tables.sizes[chosen])
        return places, counts & (counts.cumsum(dim=1) <= tables.neighbours)

    def _keys(self, features: Tensor) -> Tensor:
        return self.tables.key(self.network.policy_features(features))

    def _values(self, observations: np.ndarray) -> Tensor:
        def best(indices: Tensor, features: Tensor) -> Tensor:
            return self.tables(*self.network.split_masks(features)).amax(dim=1)

        return self.engine.evaluate(observations, best)

    def _digests(self, stacks: np.ndarray) -> np.ndarray:
        """Keys drift, so a state is known by what the encoder sees of it."""
        frames = np.ascontiguousarray(frames_in(self.network.spaces, stacks))
        return np.frombuffer(bytearray().join(map(xxhash.xxh3_64_digest, frames)), np.int64)

    def _new_buffer(self) -> ReplayBuffer:
        return ReplayBuffer(self.spec.capacity, self.network.spaces, self.network.frame_stack, 0)
