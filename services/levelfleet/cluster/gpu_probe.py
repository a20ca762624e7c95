"""Tries torch on each GPU, and prints what happened. It runs alone, as a driver can crash it."""

import json
import sys
from typing import Any

import torch


def main() -> None:
    """The one argument is the most GPUs to try."""
    found: dict[str, Any] = {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "is_cpu_build": not (torch.version.cuda or torch.version.hip),
        "builds": {
            cuda: sorted(listed["x86_64"] if isinstance(listed, dict) else listed)
            for cuda, listed in getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {}).items()
        },
        "cards": [],
    }
    try:
        torch.cuda.init()
        for index in range(min(int(sys.argv[1]), torch.cuda.device_count())):
            card = torch.cuda.get_device_properties(index)
            found["capability"] = card.major, card.minor
            _compute_on(f"cuda:{index}")
            found["cards"].append((str(card.uuid), card.name))
    except Exception as error:
        found["error"] = (str(error).strip() or repr(error)).splitlines()[0]
    print(json.dumps(found))


def _compute_on(device: str) -> None:
    """With torch's own kernels, cuDNN's and cuBLAS's, which each drop old cards in their turn."""
    try:
        ones = torch.ones(4, 4, 4, 4, device=device)
        maps = torch.nn.functional.conv2d(ones, ones).flatten(1)
        if (total := (maps @ maps).sum().item()) != 64**3:
            raise ArithmeticError(f"a sum that is {64**3} came out as {total}")
    except RuntimeError as error:
        # Jobs wait for a card that another program fills.
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
