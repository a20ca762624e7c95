"""All that changes the tables: new returns, eviction, and gradient steps on single rows."""

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.algorithms.nec.tables import Tables
from levelfleet.policies.devices import upload

_DECAY, _EPSILON = 0.9, 1e-5


class Writer(nn.Module):
    """It holds what only the learner needs of each row."""

    clock: Tensor
    used: Tensor
    """The clock when each row was last written, or a neighbour."""
    squares: Tensor
    """RMSProp's mean squares: one for a row's whole key, and one for its value."""

    def __init__(self, tables: Tables) -> None:
        super().__init__()
        self.register_buffer("clock", torch.zeros((), dtype=torch.int64))
        self.register_buffer("used", torch.zeros(tables.values.shape, dtype=torch.int64))
        self.register_buffer("squares", torch.zeros(*tables.values.shape, 2))

    def write(
        self,
        tables: Tables,
        action: int,
        digests: np.ndarray,
        keys: Tensor,
        returns: np.ndarray,
        rate: float,
    ) -> None:
        """A state that comes n times is written once, and moves as by n writes of its mean."""
        digests, firsts, states, counts = np.unique(digests, True, True, True)
        means = (np.bincount(states, returns) / counts).astype(np.float32)
        rates = (1 - (1 - rate) ** counts).astype(np.float32)
        rows, size = np.full(len(digests), -1), int(tables.sizes[action])
        held = tables.digests[action, :size].cpu().numpy()
        _, ours, theirs = np.intersect1d(digests, held, assume_unique=True, return_indices=True)
        rows[ours] = theirs
        used, known = self.used[action].cpu().numpy(), rows >= 0
        victims = np.concatenate([np.arange(size, len(used)), used[:size].argsort(kind="stable")])
        victims = victims[~np.isin(victims, rows[known])]
        new = np.flatnonzero(~known)
        new = new[firsts[new].argsort()][: len(victims)]
        rows[new], rates[new] = victims[: len(new)], 1

        def kept(array: np.ndarray) -> Tensor:
            return upload(array[rows >= 0], keys.device)

        places = action * len(used) + kept(rows)
        values = tables.read(places)[1].lerp(kept(means), kept(rates))
        self._put(tables, places, keys[kept(firsts)], values)
        tables.digests.view(-1)[places] = kept(digests)
        tables.sizes[action] = min(size + len(new), len(used))
        self.squares.view(-1, 2)[places] *= kept(known)[:, None]

    def descend(self, tables: Tables, places: Tensor, gradients: Tensor, rate: float) -> None:
        """RMSProp on these rows alone. Each gradient is that of a key, followed by its value's."""
        places, inverse = places.unique(return_inverse=True)
        sums = gradients.new_zeros(len(places), gradients.shape[1]).index_add_(
            0, inverse, gradients
        )
        of_keys, of_values = sums[:, :-1], sums[:, -1]
        latest = torch.stack([of_keys.square().mean(dim=1), of_values.square()], dim=1)
        squares = self.squares.view(-1, 2)
        squares[places] = moved = squares[places].lerp(latest, 1 - _DECAY)
        (keys, values), steps = tables.read(places), rate / (moved.sqrt() + _EPSILON)
        self._put(tables, places, keys - steps[:, :1] * of_keys, values - steps[:, 1] * of_values)

    def _put(self, tables: Tables, places: Tensor, keys: Tensor, values: Tensor) -> None:
        tables.keys.flatten(0, 1).index_copy_(0, places, keys)
        tables.norms.view(-1)[places] = keys.square().sum(dim=1)
        tables.values.view(-1)[places] = values
        self.used.view(-1)[places] = self.clock.add_(1)
