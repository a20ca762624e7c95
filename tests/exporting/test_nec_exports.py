"""NEC's tables go into its exports."""

import numpy as np
import onnxruntime
import pytest
import torch
from ray.rllib.core.rl_module.rl_module import RLModule

from levelfleet import load_policy
from tests.commands import refusal, succeeds
from tests.helpers import one_torch_thread  # noqa: F401
from tests.masked import doors
from tests.toys import Training

NEC = {"name": "nec", "envs": 2, "rollout": 16, "rows": 60, "neighbours": 5, "batch": 8}
RNG = np.random.default_rng(0)
CASES = {
    "masks": (doors(), RNG.random((7, 5), np.float32), RNG.random((7, 5)) < 0.7),
    "pixels": ("atari/seaquest", RNG.integers(256, size=(7, 4, 84, 84), dtype=np.uint8), None),
}


def trained(env, folder):
    """Some of its tables hold fewer rows than a state has neighbours."""
    training = Training(env, NEC | {"novelty": 1}, {"hidden": 8}).run(1)
    assert 0 <= training.agent.tables.sizes.min() < 5 and training.agent.tables.values.any()
    (path := folder / "policy.safetensors").write_bytes(training.policy_file())
    return path


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_exports_give_our_values_and_actions(tmp_path, case):
    env, seen, masks = CASES[case]
    policy = load_policy(path := trained(env, tmp_path))
    q, ours = policy.logits(seen, action_mask=masks), policy.act(seen, True, action_mask=masks)
    assert len(np.unique(q)) > 7

    succeeds("export", path, "--out", tmp_path / "policy.onnx")
    feed = {"obs": seen} | ({} if masks is None else {"action_mask": masks})
    actions, logits = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, feed)
    np.testing.assert_allclose(logits, q, atol=2e-4)
    assert actions.tolist() == ours.tolist()

    succeeds("export", path, "--out", tmp_path / "module")
    given = torch.tensor(seen) if masks is None else {"observations": seen, "action_mask": masks}
    found = RLModule.from_checkpoint(str(tmp_path / "module")).forward_inference({"obs": given})
    assert found["actions"].tolist() == ours.tolist()


def test_tables_that_onnx_cannot_hold_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("levelfleet.exporting.onnx_model._MOST_BYTES", 10_000)
    path, out = trained(doors(), tmp_path), tmp_path / "policy.onnx"
    assert "one ONNX file holds at most" in refusal("export", path, "--out", out)
    assert not out.exists()
