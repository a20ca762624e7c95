"""Memory between an encoder and its heads."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from levelfleet.policies.cuda.capture import needs_fixed_shapes


class Core(nn.Module):
    """An LSTM or a GRU, whose output is added to the features. Its state is one flat vector."""

    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        self._is_lstm = kind == "lstm"
        self.layer = (nn.LSTM if self._is_lstm else nn.GRU)(width, width, batch_first=True)

    def forward(self, features: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """Features are [rows, steps, width]. A row's memory is cleared wherever it is `first`."""
        if needs_fixed_shapes():
            return self._step_by_step(features, memory, first)
        # The layer takes whole stretches between episode starts, which is many times quicker.
        is_long = first.shape[1] > 1
        starts = (first[:, 1:].any(dim=0).nonzero()[:, 0] + 1).tolist() if is_long else []
        outputs = []
        for begin, end in pairwise([0, *starts, first.shape[1]]):
            memory = memory * ~first[:, begin, None]
            states = [state[None].contiguous() for state in memory.split(features.shape[2], dim=1)]
            output, after = self.layer(
                features[:, begin:end], states if self._is_lstm else states[0]
            )
            memory = torch.cat(after, dim=2)[0] if self._is_lstm else after[0]
            outputs.append(output)
        return features + torch.cat(outputs, dim=1), memory

    def _step_by_step(
        self, features: Tensor, memory: Tensor, first: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same operations wherever episodes start, as a graph needs."""
        weights, outputs = list(self.layer.parameters()), []
        states = list(memory.split(features.shape[2], dim=1))
        for inputs, is_kept in zip(features.unbind(1), (~first)[..., None].unbind(1), strict=True):
            states = [state * is_kept for state in states]
            if self._is_lstm:
                states = list(torch.lstm_cell(inputs, states, *weights))
            else:
                states = [torch.gru_cell(inputs, states[0], *weights)]
            outputs.append(states[0])
        return features + torch.stack(outputs, dim=1), torch.cat(states, dim=1)
