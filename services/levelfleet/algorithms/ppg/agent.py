"""Phasic policy gradient (Cobbe et al., 2021).

Policy and value have separate networks. Every so many PPO updates, the policy's features learn to
predict values too, while the policy is held where it is.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import zstandard
from torch import Tensor, nn
from torch.optim import Optimizer

from levelfleet.algorithms import losses
from levelfleet.algorithms.agent import averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch, HeldFrames, distinct_rows
from levelfleet.algorithms.captured_step import Progress
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.engine.optimizers import adam
from levelfleet.algorithms.ppg.spec import PPGSpec
from levelfleet.algorithms.ppo.agent import PPO
from levelfleet.algorithms.samples import Columns, Samples
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.policies.networks.actor_critic import to_array
from levelfleet.policies.networks.encoders import orthogonal


class StoredRollout(NamedTuple):
    """One env's frames resemble each other, so they are compressed together."""

    packed: bytes
    stacks: np.ndarray
    columns: Columns

    @classmethod
    def of(cls, batch: Batch, row: int, columns: Columns) -> "StoredRollout":
        rows = batch.stacks[batch.observations[row, :-1]]
        used, stacks = np.unique(rows, return_inverse=True)
        packed = zstandard.compress(batch.frames.gather(used).data, 3)
        return cls(packed, stacks.reshape(rows.shape), {n: c[row] for n, c in columns.items()})

    def arrays(self) -> Arrays:
        columns = prefixed("columns", {n: to_array(c) for n, c in self.columns.items()})
        return columns | {"packed": np.frombuffer(self.packed, np.uint8), "stacks": self.stacks}


class PPG(PPO[PPGSpec]):
    is_capturable = True
    experience_depends_on = (*PPO.experience_depends_on, "gae_lambda")

    def make_layers(self) -> dict[str, nn.Module]:
        self.store: list[StoredRollout] = []
        return {"aux_value": orthogonal(nn.Linear(self.network.spec.hidden, 1), gain=0.1)}

    def make_optimizers(self) -> dict[str, Optimizer]:
        parameters = self.trained().values()
        return {name: adam(parameters, 1e-8) for name in ("optimizer", "aux_optimizer")}

    def experience(self) -> Iterator[Arrays]:
        return map(StoredRollout.arrays, self.store.copy())

    def load_experience(self, chunks: Iterable[Arrays]) -> None:
        def rollout(chunk: Arrays) -> StoredRollout:
            columns = {n: self.engine.tensor(a) for n, a in under("columns", chunk).items()}
            return StoredRollout(chunk["packed"].tobytes(), chunk["stacks"], columns)

        self.store = list(map(rollout, chunks))

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec, columns = self.spec, self.columns(batch, self.spec.gae_lambda)
        columns["advantages"] = losses.standardise(columns["advantages"])
        samples = Samples(self.engine, batch.observations[:, :-1], columns).as_steps()
        history = self.epochs(samples, progress, rng)
        kept = self.context(batch) | {"targets": columns["targets"]}
        self.store += self.engine.spread(
            lambda row: StoredRollout.of(batch, row, kept), range(len(batch.envs))
        )
        megabytes = sum(len(rollout.packed) for rollout in self.store) / 1e6
        if (self.updates + 1) % spec.policy_updates == 0:
            history += self._auxiliary_epochs(progress, rng)
        return {**averaged(history), "store_megabytes": megabytes}

    def objective(self, minibatch: Samples, progress: Progress) -> Term:
        return minibatch.term(partial(self.loss, progress))

    def auxiliary_objective(self, minibatch: Samples, progress: Progress) -> Term:
        return minibatch.term(self.auxiliary_loss)

    def auxiliary_loss(self, old: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
        outputs, values = self.network.heads(features)
        guesses = self.layers["aux_value"](self.network.policy_features(features)).squeeze(-1)
        aux_loss, value_loss = (0.5 * (v - old["targets"]).square() for v in (guesses, values))
        kl = self.network.distribution.kl(old["outputs"], outputs)
        total = aux_loss + value_loss + self.spec.clone_coef * kl
        return total, {"aux_value_loss": aux_loss, "aux_kl": kl}

    def _auxiliary_epochs(self, progress: float, rng: np.random.Generator) -> list[Metrics]:
        store, self.store, history = self.store, [], []
        size = self.spec.aux_rollouts
        for begin in range(0, len(store) if self.spec.aux_epochs else 0, size):
            some = store[begin : begin + size]
            outputs = self._unpack(some).policy_outputs().view(len(some), len(some[0].stacks), -1)
            store[begin : begin + size] = [
                rollout._replace(columns=rollout.columns | {"outputs": its_outputs})
                for rollout, its_outputs in zip(some, outputs, strict=True)
            ]
        for _ in range(self.spec.aux_epochs):
            for chosen in np.array_split(rng.permutation(len(store)), -(-len(store) // size)):
                samples = self._unpack([store[i] for i in chosen])
                history.append(
                    self.minimise(self.auxiliary_objective, samples, progress, rng, "aux_optimizer")
                )
        return history

    def _unpack(self, rollouts: Sequence[StoredRollout]) -> Samples:
        spaces = self.network.spaces
        blocks = [
            np.frombuffer(unpacked, spaces.frame_dtype).reshape(-1, *spaces.packed_shape)
            for unpacked in self.engine.spread(zstandard.decompress, [r.packed for r in rollouts])
        ]
        offsets = np.cumsum([0, *map(len, blocks[:-1])])
        stacks = np.concatenate([r.stacks + o for r, o in zip(rollouts, offsets, strict=True)])
        distinct, numbers = distinct_rows(stacks)
        columns = {n: torch.stack([r.columns[n] for r in rollouts]) for n in rollouts[0].columns}
        source = HeldFrames(np.concatenate(blocks), distinct)
        return Samples(self.engine, numbers.reshape(len(rollouts), -1), columns, source).as_steps()
