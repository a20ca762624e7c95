"""What a worker tells the coordinator of its GPU, and how it gives that GPU's memory back."""

import gc
import os

import torch

from levelfleet.core import gpus
from levelfleet.policies.cuda.capture import release_memory
from levelfleet.transport.v1 import workers_pb2


def report_gpus(request: workers_pb2.PollRequest) -> None:
    """It makes no call to CUDA, so it neither opens a context nor breaks a capture."""
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        return
    if torch.cuda.is_initialized():
        request.gpu_bytes = torch.cuda.memory_reserved(0)
    del request.gpus[:]
    for card in gpus.offered():
        request.gpus.add(**gpus.read(card)._asdict())


def free_gpu_memory() -> None:
    """Gives back what torch has cached for a task that is over, since other jobs share the GPU."""
    if torch.cuda.is_initialized():
        gc.collect()
        release_memory(torch.device("cuda"))
