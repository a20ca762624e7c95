"""A policy as an ONNX model, with its preprocessing inside."""

import json
import logging
import warnings

import torch
from torch import Tensor, nn

from levelfleet.networks.policy import policy_from_bytes
from levelfleet.networks.standalone import Standalone
from levelfleet.spaces import Field

_OPSET = 18
_EXAMPLE_BATCH = 2


class _Graph(nn.Module):
    """It takes one input for each field of an observation, and a state only if it needs one."""

    def __init__(self, policy: Standalone) -> None:
        super().__init__()
        self.policy, self._fields = policy, policy.network.spaces.fields

    def examples(self) -> dict[str, Tensor]:
        dtype = getattr(torch, self.policy.network.spaces.frame_dtype)
        inputs = {".".join(["obs", *map(str, f.path)]): (f.shape, _dtype(f)) for f in self._fields}
        inputs = inputs or {"obs": (self.policy.input_shape, dtype)}
        if size := self.policy.state_size:
            inputs["state"] = (size,), torch.float32
        return {k: torch.zeros(_EXAMPLE_BATCH, *shape, dtype=t) for k, (shape, t) in inputs.items()}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        frames, has_state = inputs[0], self.policy.state_size > 0
        if self._fields:
            frames = torch.cat(list(map(_flat, self._fields, inputs)), dim=1)
        state = inputs[-1] if has_state else torch.zeros(frames.shape[0], 0)
        outputs, _, state = self.policy(frames, state)
        return (self.policy.greedy(outputs), outputs, *[state][:has_state])


def onnx_model(policy_file: bytes, skill: int = 0) -> bytes:
    policy = policy_from_bytes(policy_file)
    graph = _Graph(Standalone(policy, skill)).eval()
    inputs, batch = graph.examples(), {0: torch.export.Dim("batch")}
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action", "logits", *(["next_state"] if "state" in inputs else [])],
            dynamic_shapes=((batch,) * len(inputs),),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # they hold this machine's paths
    model.metadata_props.add(key="levelfleet", value=json.dumps(policy.metadata))
    return model.SerializeToString()


def _dtype(field: Field) -> torch.dtype:
    return torch.int64 if field.classes else torch.uint8 if field.is_bytes else torch.float32


def _flat(field: Field, values: Tensor) -> Tensor:
    if field.classes:
        values = values[..., None] - field.first_class == torch.arange(field.classes)
    return values.float().reshape(-1, field.size)
