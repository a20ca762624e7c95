"""Installs each peer into an environment of its own, and runs it under limits."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cells import HERE
from benchmarks.common import PeakMemory
from benchmarks.workloads import Marks, Workload
from levelfleet.cluster.programs import ALLOCATOR_SETTINGS, offline_ray_environment

PACKAGES = {
    "stable_baselines3": ["stable-baselines3==2.9.2"],
    "rllib": ["ray[rllib]", "pyarrow<24", "ale-py==0.12.1"],
    "sample_factory": ["sample-factory==2.1.1", "opencv-python<4.12"],
}
MEMORY_CAP_GB = 12
TIME_LIMIT_SECONDS = 400


@cache
def install(peer: str) -> Path:
    folder = HERE / ".peers" / peer
    python, procgen = folder / "bin/python", "procgen" + "-mirror" * (sys.version_info >= (3, 11))
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [python, "-m", "pip", "install", "-q", "--no-compile"]
        common = ["torch==2.13.0", "numpy<2", f"{procgen}==0.10.7"]
        pins = ["-c", HERE.parent / "constraints.txt"] if peer == "rllib" else []
        subprocess.run([*pip, *pins, *PACKAGES[peer], *common], check=True)
        if peer == "sample_factory":  # its own pin of Gymnasium is too old for the vector env
            subprocess.run([*pip, "--no-deps", "ale-py==0.12.1", "gymnasium==1.1.1"], check=True)
        (folder / "installed").touch()
    return python


def run_peer(peer: str, workload: Workload) -> dict[str, Any]:
    command = [install(peer), HERE / f"peers/run_{peer}.py", json.dumps(asdict(workload))]
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        environment = os.environ | offline_ray_environment(Path(scratch), True) | ALLOCATOR_SETTINGS
        environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # for their whole minibatches
        environment |= {"PYTHONPATH": str(HERE / "peers"), "TMPDIR": scratch}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start compiles torch anew
        process = psutil.Popen(command, env=environment, stdout=log, stderr=log, cwd=scratch)
        memory, deadline = PeakMemory(process), time.monotonic() + TIME_LIMIT_SECONDS
        try:
            while not (rate := workload.rate(_marks(Path(log.name)))):
                is_late = time.monotonic() > deadline
                if process.poll() is not None or (is_late and not _marks(Path(log.name))):
                    raise RuntimeError(
                        f"{peer} did not train: {Path(log.name).read_text()[-3000:]}"
                    )
                if memory.sample() > MEMORY_CAP_GB or is_late:
                    break
                time.sleep(0.5)
        finally:
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    member.kill()
            process.wait()
    return {"steps_per_second": rate, "peak_gb": memory.peak}


def _marks(log: Path) -> Marks:
    lines = (line.split() for line in log.read_text(errors="replace").splitlines())
    return [(float(line[1]), int(line[2])) for line in lines if line[:1] == ["mark"]]
