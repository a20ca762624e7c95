"""A policy as an RLlib `RLModule`. Exported checkpoints name this class, so it must stay here."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from levelfleet.envs.as_gymnasium import action_space, observation_space
from levelfleet.errors import BadInput
from levelfleet.networks.policy import policy_from_bytes
from levelfleet.networks.standalone import Standalone

_MARKER = "exported-by-levelfleet"


class LevelfleetModule(TorchRLModule, ValueFunctionAPI):
    """With a state, observations are [batch, time, ...], as RLlib has it; or one step's."""

    def setup(self) -> None:
        policy = policy_from_bytes(self.model_config["policy"])
        self.policy = Standalone(policy, self.model_config["skill"])

    def get_initial_state(self) -> dict[str, np.ndarray]:
        size = self.policy.state_size
        return {"state": np.zeros(size, np.float32)} if size else {}

    def _forward(self, batch: dict[str, Any], **options: Any) -> dict[str, Any]:
        outputs, _, state = self._unroll(batch)
        found: dict[str, Any] = {Columns.ACTION_DIST_INPUTS: outputs}
        return found | ({Columns.STATE_OUT: {"state": state}} if self.policy.state_size else {})

    @torch.no_grad()
    def _forward_inference(self, batch: dict[str, Any], **options: Any) -> dict[str, Any]:
        found = self._forward(batch)
        if self.policy.network.head_spec.is_greedy:  # its outputs are no probabilities
            found[Columns.ACTIONS] = self.policy.greedy(found[Columns.ACTION_DIST_INPUTS])
        return found

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        return self._unroll(batch)[1]

    def _unroll(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        frames = torch.as_tensor(batch[Columns.OBS])
        state = (batch.get(Columns.STATE_IN) or {}).get("state")
        if state is None:
            state = torch.zeros(len(frames), self.policy.state_size, device=frames.device)
        if frames.shape[1:] == self.policy.input_shape:
            return self.policy(frames, torch.as_tensor(state))
        steps = []
        for column in frames.unbind(1):
            *results, state = self.policy(column, torch.as_tensor(state))
            steps.append(results)
        outputs, values = (torch.stack(each, dim=1) for each in zip(*steps, strict=True))
        return outputs, values, state


def write_rl_module(policy_file: bytes, skill: int, folder: Path) -> None:
    """It replaces an earlier export, and nothing else."""
    policy = Standalone(policy_from_bytes(policy_file), skill)
    spaces = policy.network.spaces
    logging.getLogger("ray._common.deprecation").setLevel(logging.ERROR)  # of its own code
    module = LevelfleetModule(
        observation_space=observation_space(spaces, policy.input_shape),
        action_space=action_space(spaces),
        model_config={"policy": policy_file, "skill": skill, "max_seq_len": 20},
    )
    try:
        if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
            raise BadInput(f"{folder} already holds other files; name a new folder")
        with tempfile.TemporaryDirectory() as scratch:  # RLlib would read our path as a URL
            module.save_to_path(scratch)
            Path(scratch, _MARKER).touch()
            shutil.copytree(scratch, folder, dirs_exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write {folder}: {error.strerror or error}") from None
