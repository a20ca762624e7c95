"""A policy as an RLlib `RLModule`. Exported checkpoints name this class, so it must stay here."""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchMultiCategorical
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from levelfleet.core.errors import BadInput
from levelfleet.core.masks import MASK_KEY, observation_key
from levelfleet.core.spaces import Spaces
from levelfleet.envs.as_gymnasium import beside_mask, flat_action_space, observation_space
from levelfleet.exporting.standalone import Standalone
from levelfleet.policies.actor_critic import ActorCriticPolicy
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.policy import Decision

_MARKER = "exported-by-levelfleet"


def distribution_of(spaces: Spaces) -> Any:
    """None where RLlib knows it by the action space."""
    lengths = list(spaces.choices)
    return TorchMultiCategorical.get_partial_dist_cls(input_lens=lengths) if lengths else None


class LevelfleetModule(TorchRLModule, ValueFunctionAPI):
    """With a state, observations are [batch, time, ...], as RLlib has it; or one step's."""

    def setup(self) -> None:
        # RLlib's checkpoints are pickles, so whoever opens one has trusted it already.
        policy = policy_from_bytes(self.model_config["policy"], trust_code=True)
        policy.is_recorded = True  # for its values
        self._samples = type(policy) is ActorCriticPolicy and not policy.network.head_spec.is_greedy
        """Whether its logits are those of the distribution that it acts by."""
        self.policy = policy  # checkpoints hold its weights under this name
        self._step = Standalone(policy, self.model_config["skill"])
        self.action_dist_cls = distribution_of(policy.spaces)

    def get_initial_state(self) -> dict[str, np.ndarray]:
        size = self._step.state_size
        return {"state": np.zeros(size, np.float32)} if size else {}

    def _forward(self, batch: dict[str, Any], **options: Any) -> dict[str, Any]:
        return self._outputs(self._unroll(batch))

    @torch.no_grad()
    def _forward_inference(self, batch: dict[str, Any], **options: Any) -> dict[str, Any]:
        decision = self._unroll(batch)
        return self._outputs(decision) | (
            {} if self._samples else {Columns.ACTIONS: decision.actions}
        )

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        return self._unroll(batch).columns["values"]

    def _outputs(self, decision: Decision) -> dict[str, Any]:
        found: dict[str, Any] = {Columns.ACTION_DIST_INPUTS: decision.logits}
        if self._step.state_size:
            found[Columns.STATE_OUT] = {"state": decision.memory}
        return found

    def _unroll(self, batch: dict[str, Any]) -> Decision:
        frames, masks, spaces = batch[Columns.OBS], None, self._step.spaces
        if spaces.mask:
            if not (isinstance(frames, Mapping) and MASK_KEY in frames):
                raise BadInput(f"this policy needs action masks: obs is {self.observation_space}")
            frames, masks = frames[observation_key(spaces)], torch.as_tensor(frames[MASK_KEY])
        frames = torch.as_tensor(frames)
        state = (batch.get(Columns.STATE_IN) or {}).get("state")
        if state is None:
            state = torch.zeros(len(frames), self._step.state_size, device=frames.device)
        if frames.shape[1:] == self._step.input_shape:
            return self._step(frames, torch.as_tensor(state), masks)
        steps = []
        for time, column in enumerate(frames.unbind(1)):
            mask = None if masks is None else masks[:, time]
            steps.append(last := self._step(column, torch.as_tensor(state), mask))
            state = last.memory
        logits = [step.logits for step in steps if step.logits is not None]
        return Decision(
            torch.stack([step.actions for step in steps], dim=1),
            state,
            torch.stack(logits, dim=1) if logits else None,
            {name: torch.stack([s.columns[name] for s in steps], dim=1) for name in last.columns},
        )


def write_rl_module(policy_file: bytes, skill: int, folder: Path) -> None:
    """It replaces an earlier export, and nothing else."""
    policy = Standalone(policy_from_bytes(policy_file), skill)
    spaces, frames = policy.spaces, observation_space(policy.spaces, policy.input_shape)
    logging.getLogger("ray._common.deprecation").setLevel(logging.ERROR)  # of its own code
    module = LevelfleetModule(
        observation_space=beside_mask(spaces, observation_key(spaces), frames)
        if spaces.mask
        else frames,
        action_space=flat_action_space(spaces),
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
