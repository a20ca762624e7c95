"""The check at a start, on stand-ins for NVIDIA's library and for builds of torch with CUDA."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from levelfleet.cluster import gpu_check, gpu_probe
from levelfleet.core import gpus
from tests.cluster.helpers import TINY, command, write_spec

# Two cards. The second has more memory free, and admits one process.
NVML = """
#include <stdlib.h>
#include <string.h>
static int setting(const char *name) { return atoi(getenv(name)); }
int nvmlInit_v2(void) { return setting("STATUS"); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = setting("DRIVER"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
static int cards[] = {0, 1};
int nvmlDeviceGetHandleByIndex_v2(unsigned i, int **card) { *card = cards + i; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, int **card) {
    *card = cards + !strcmp(uuid, "GPU-u1");
    return strncmp(uuid, "GPU-u", 5) ? 6 : 0;
}
int nvmlDeviceGetIndex(int *card, unsigned *index) { *index = *card; return 0; }
int nvmlDeviceGetComputeMode(int *card, int *mode) { *mode = 3 * *card; return 0; }
int nvmlDeviceGetMemoryInfo(int *card, unsigned long long *memory) {
    memory[0] = 80e9, memory[1] = 30e9 + 40e9 * *card, memory[2] = memory[0] - memory[1];
    return 0;
}
int nvmlDeviceGetCudaComputeCapability(int *card, int *major, int *minor) {
    *major = setting("CARD") / 10, *minor = setting("CARD") % 10;
    return 0;
}
"""
TORCH = """
import os
from types import SimpleNamespace as Namespace
from unittest.mock import MagicMock

def fail(stage):
    if message := os.environ.get(stage):
        raise RuntimeError(message)

def ones(*shape, device):
    fail("KERNEL_ERROR")

major, minor = divmod(int(os.environ["CARD"]), 10)
__version__, version = "2.13.0", Namespace(cuda="13.0", hip=None)
cuda = Namespace(
    init=lambda: fail("INIT_ERROR"),
    device_count=lambda: 2,
    get_device_properties=lambda i: Namespace(name="A", uuid=f"u{i}", major=major, minor=minor),
    PYTORCH_RELEASES_CODE_CC={"12.6": {"x86_64": {60, 80, 90}}, "13.0": {"x86_64": {80, 90, 120}}},
)
nn = MagicMock()
(nn.functional.conv2d().flatten() @ None).sum().item.return_value = 64**3
"""


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("nvidia")
    (folder / "torch.py").write_text(TORCH)
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(build, input=NVML, text=True, check=True)
    paths = f"{folder}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    ours = {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": paths}
    inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    return inherited | ours | {"STATUS": "0", "DRIVER": "13000", "CARD": "90"}


def evaluate(expression, environment):
    code = (
        "import json, os; from levelfleet.core import gpus\n"
        "from levelfleet.cluster.gpu_check import *"
    )
    arguments = [sys.executable, "-c", f"{code}; print(json.dumps({expression}))"]
    return json.loads(subprocess.check_output(arguments, env=environment))


@pytest.mark.parametrize("extra", [{}, {"KERNEL_ERROR": "CUDA error: out of memory"}])
def test_working_cards_are_offered_emptiest_first_and_a_worker_sees_one(stand_ins, extra):
    count, readings, _, seen = evaluate(
        "[claim_gpus(None), [gpus.read(card) for card in gpus.offered()],"
        " gpus.confine_to(0), os.environ['CUDA_VISIBLE_DEVICES']]",
        stand_ins | extra | {"CUDA_VISIBLE_DEVICES": "5, 3"},
    )
    assert (count, seen) == (2, "3")
    assert readings == [[1, 80e9, 70e9, True, True], [0, 80e9, 30e9, True, False]]


NO_KERNEL = {"KERNEL_ERROR": "CUDA error: no kernel image is available\nmore"}
OLD_DRIVER = {"DRIVER": "12040", "INIT_ERROR": "The NVIDIA driver on your system is too old"}


@pytest.mark.parametrize(
    ("machine", "cause", "fix"),
    [
        (OLD_DRIVER, "needs CUDA 13.0, and it has 12.4", "install torch==2.13.0+cu126 --index"),
        (OLD_DRIVER | {"CARD": "120"}, "driver is too old", "driver to 580 or later; then"),
        (NO_KERNEL | {"CARD": "61"}, "compute capability is 6.1", "torch==2.13.0+cu126"),
        (NO_KERNEL | {"CARD": "37"}, "compute capability is 3.7", "no build of this torch"),
        ({"STATUS": "18", "INIT_ERROR": "Error 804"}, "driver was upgraded", "reboot"),
        ({"KERNEL_ERROR": "uncorrectable ECC error"}, "GPU: uncorrectable ECC", "nvidia-smi"),
    ],
)
def test_each_cause_is_named_with_what_mends_it(stand_ins, machine, cause, fix):
    said = evaluate("gpu_warning()", stand_ins | machine).split("; to mend it: ")
    assert cause in said[0] and fix in said[1]


@pytest.mark.parametrize("verb", ["up", "run", "join"])
def test_a_start_is_refused_for_a_card_that_was_only_detected(stand_ins, tmp_path, verb):
    rest = {"up": [], "run": [write_spec(tmp_path, TINY)], "join": ["127.0.0.1:1", "--wait"]}[verb]
    environment = stand_ins | OLD_DRIVER | {"LEVELFLEET_TOKEN": "t" * 32}
    done = command(verb, *rest, "--home", tmp_path / "home", env=environment, timeout=60)
    assert done.returncode == 2
    assert "driver is too old" in done.stderr and done.stderr.endswith("--gpus 0\n")


def test_more_gpus_than_there_are_are_refused(stand_ins, tmp_path):
    done = command("up", "--gpus", 3, "--home", tmp_path, env=stand_ins, timeout=60)
    assert "3 GPUs are asked for, but torch finds 2" in done.stderr


@pytest.mark.skipif(bool(gpu_probe.torch.version.cuda), reason="needs torch's CPU build")
def test_the_cpu_build_of_torch_is_refused_on_a_machine_with_a_card(stand_ins):
    said = evaluate("gpu_warning()", stand_ins | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")})
    assert "is built without CUDA" in said and "-m pip install torch==" in said


def test_the_probes_own_sum_is_right():
    gpu_probe._compute_on("cpu")


def test_a_start_without_gpus_runs_no_probe(monkeypatch):
    monkeypatch.setattr(gpu_check, "_probe", lambda most: pytest.fail("it probed"))
    assert gpu_check.usable_gpus(0) == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not (gpus.has_card() or gpu_check.usable_gpus() or gpu_check.gpu_warning())
