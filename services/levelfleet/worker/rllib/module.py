"""Our network as a module that RLlib can train."""

from copy import deepcopy
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import (
    TARGET_NETWORK_ACTION_DIST_INPUTS,
    TargetNetworkAPI,
    ValueFunctionAPI,
)
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from levelfleet.exporting.rl_module import distribution_of
from levelfleet.policies.file import policy_from_bytes

_VALUES_AT_ONCE = 256


class TrainedModule(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    def setup(self) -> None:
        policy = policy_from_bytes(self.model_config["policy"])
        self.network: Any = policy.get_submodule("network")
        self.action_dist_cls = distribution_of(policy.spaces)

    def train(self, mode: bool = True) -> "TrainedModule":
        """It is in train mode for `_forward_train` alone, whatever RLlib asks."""
        return self

    def _forward(self, batch: dict[str, Any], **options: Any) -> dict[str, Tensor]:
        features = self.network.encode(batch[Columns.OBS], "policy")
        return {Columns.ACTION_DIST_INPUTS: self.network.heads(features)[0]}

    def _forward_train(self, batch: dict[str, Any], **options: Any) -> dict[str, Tensor]:
        with self.network.in_mode(training=True):
            features = self.network.encode(batch[Columns.OBS])
        outputs = self.network.heads(features)[0]
        return {Columns.ACTION_DIST_INPUTS: outputs, Columns.EMBEDDINGS: features}

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        if embeddings is None:  # for advantages, of a whole batch
            with torch.no_grad():
                parts = batch[Columns.OBS].split(_VALUES_AT_ONCE)
                embeddings = torch.cat([self.network.encode(part, "value") for part in parts])
        return self.network.heads(embeddings)[1]

    def make_target_networks(self) -> None:
        self.target = deepcopy(self.network).requires_grad_(False)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.network, self.target)]

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: self.target(batch[Columns.OBS])[0]}

    def get_non_inference_attributes(self) -> list[str]:
        return ["target"]
