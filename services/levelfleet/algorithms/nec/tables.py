"""A table of keys and values for each action, and the Q-values that are read from them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.distributions import ILLEGAL
from levelfleet.policies.networks.encoders import orthogonal
from levelfleet.policies.networks.kernels import is_eager_on_cpu

FAR = 1e30
"""The squared norm of an empty row. Weights must be finite."""


class Tables(nn.Module):
    """The paper's differentiable neural dictionaries, with the layer that makes their keys.

    Buffers are [actions, rows, ...], and each table's first `sizes` rows are filled.
    """

    keys: Tensor
    norms: Tensor
    values: Tensor
    digests: Tensor
    sizes: Tensor

    def __init__(self, features: int, actions: int, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.neighbours, self.delta = options["neighbours"], options["delta"]
        self.key = orthogonal(nn.Linear(features, options["key_size"]), gain=1.0)
        shape = actions, options["rows"]
        self.register_buffer("keys", torch.zeros(*shape, options["key_size"]))
        self.register_buffer("norms", torch.full(shape, FAR))
        self.register_buffer("values", torch.zeros(shape))
        self.register_buffer("digests", torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("sizes", torch.zeros(actions, dtype=torch.int64))

    @classmethod
    def added_to(cls, network: ActorCritic, options: Mapping[str, Any]) -> "Tables":
        """As one of its layers, they are published, saved and exported with its weights."""
        tables = cls(network.spec.hidden, network.spaces.actions, options)
        network.add_module("tables", tables.to(next(network.parameters()).device))
        return tables

    def forward(self, features: Tensor, illegal: Tensor | None) -> Tensor:
        """Q as [n, actions]. An action with an empty table ties with the best, so it gets tried."""
        queries, count = self.key(features), self.sizes.shape[0]
        rows = torch.stack([self.nearest(action, queries) for action in range(count)], dim=1)
        actions = torch.arange(count, device=rows.device)[:, None]
        places = self.places(actions, rows)
        q = self.weigh(queries[:, None], *self.read(places), rows < self.sizes[actions])
        is_known = (self.sizes > 0).expand_as(q)
        is_rival = is_known if illegal is None else is_known & (illegal == 0)
        best = q.masked_fill(~is_rival, ILLEGAL).amax(dim=1, keepdim=True)
        q = q.where(is_known, best.masked_fill(best == ILLEGAL, 0))
        return q if illegal is None else q.masked_fill(illegal > 0, ILLEGAL)

    def nearest(self, action: int, queries: Tensor, spare: int = 0) -> Tensor:
        """[n, neighbours + spare] rows, nearest first. Empty ones come last."""
        keys, norms, count = self.keys[action], self.norms[action], self.neighbours + spare
        if is_eager_on_cpu(queries):  # a graph's shapes are fixed, so it searches empty rows too
            size = max(int(self.sizes[action]), count)
            keys, norms = keys[:size], norms[:size]
        # Squared distances less the query's own norm. They only rank, as they lose digits.
        scores = torch.addmm(norms, -2 * queries.detach(), keys.T)
        return scores.topk(count, largest=False).indices

    def places(self, actions: Tensor, rows: Tensor) -> Tensor:
        """Numbers rows through all the tables."""
        return actions * self.values.shape[1] + rows

    def read(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of their keys and values."""
        keys = nn.functional.embedding(places, self.keys.flatten(0, 1))
        return keys, self.values.flatten()[places]

    def weigh(self, queries: Tensor, keys: Tensor, values: Tensor, counts: Tensor) -> Tensor:
        """The kernel's mean over the neighbours that count, or 0 if none does."""
        weights = counts / ((queries.unsqueeze(-2) - keys).square().sum(dim=-1) + self.delta)
        totals = weights.sum(dim=-1, keepdim=True)
        return (weights / totals.masked_fill(totals == 0, 1) * values).sum(dim=-1)
