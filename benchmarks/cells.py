"""Stores a benchmark's results as each one finishes, so that it can go on after a stop."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from levelfleet.core.files import write_json

HERE = Path(__file__).resolve().parent


class Cells:
    """Results by name. Delete the file to measure again."""

    def __init__(self, benchmark: str) -> None:
        self._path = HERE / "results" / f"{benchmark}.json"
        self.done = json.loads(self._path.read_text())["cells"] if self._path.exists() else {}

    def get(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self.done:
            print(f"measuring {name}", flush=True)
            self.done[name] = measure()
            write_json(self._path, {"hardware": hardware(), "cells": self.done})
        return self.done[name]


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{len(os.sched_getaffinity(0))} cores of {next(names, 'an unnamed CPU')}"
