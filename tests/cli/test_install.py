"""Which Python `make` takes, and the pins that each one gets."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import requires
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cluster.helpers import ROOT

# It passes for the Python in $version, and can make nothing but .venv.
PYTHON = """
if [ "$1" = -c ]; then exec {real} -S -c "import sys; sys.version_info = $version
sys.modules['ensurepip'] = sys
$2"; fi
[ "$3" = .venv ] || exit 1
mkdir -p .venv/bin && echo "$version" > .venv/version
echo "#!/bin/sh" > .venv/bin/pip && chmod +x .venv/bin/pip
"""
OLD, NEW, TOO_NEW = (3, 10, 12, "final"), (3, 12, 3, "final"), (3, 13, 0, "final")
UBUNTU_22 = {"python3": OLD, "python3.10": OLD, "python3.11": (3, 11, 0, "candidate")}


def install(folder, pythons, **variables):
    (tools := folder / "bin").mkdir()
    (folder / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/install-python.sh", folder / "scripts")
    (folder / "scripts/install-system.sh").symlink_to(shutil.which("true"))
    for name in ("bash", "chmod", "dirname", "mkdir"):
        (tools / name).symlink_to(shutil.which(name))
    for name, version in pythons.items():
        code = PYTHON.format(real=sys.executable)
        (tools / name).write_text(f'#!/bin/sh\nversion="{version}"{code}')
        (tools / name).chmod(0o755)
    variables["PATH"] = str(tools)
    return subprocess.run([script, "."], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("pythons", "named", "taken"),
    [(UBUNTU_22 | {"python3.12": NEW}, "", NEW), (UBUNTU_22, "python3.10", OLD)],
)
def test_python_3_10_is_taken_only_by_name(tmp_path, pythons, named, taken):
    assert install(tmp_path, pythons, PYTHON=named).returncode == 0
    assert (tmp_path / ".venv/version").read_text() == f"{taken}\n"


@pytest.mark.parametrize(
    ("pythons", "named", "words"),
    [
        (UBUNTU_22, "", "PYTHON=python3.10 works too, but"),
        ({"python3": TOO_NEW, "python3.12": NEW}, "python3", "python3 is not a release of"),
    ],
)
def test_no_other_python_is_taken_without_a_word(tmp_path, pythons, named, words):
    done = install(tmp_path, pythons, PYTHON=named)
    assert done.returncode == 1 and words in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12"])
def test_each_python_has_one_pin_for_each_dependency(python):
    machine = {"python_version": python, "platform_machine": "x86_64"}

    def chosen(lines, extras=("",)):
        return [
            each
            for each in map(Requirement, lines)
            if not each.marker or any(each.marker.evaluate(machine | {"extra": e}) for e in extras)
        ]

    def pins(file):
        found = chosen(re.findall(r"(?m)^\w[^\\\n]*", (ROOT / file).read_text()))
        versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in found}
        assert len(versions) == len(found)
        return versions

    pinned = pins("constraints.txt")
    for need in chosen(requires("levelfleet"), ("cluster", "wandb", "dev")):
        if need.name != "levelfleet":
            assert pinned[canonicalize_name(need.name)] in need.specifier, "run `make pins`"
    assert pins("procgen.txt") == {n: v for n, v in pinned.items() if n.startswith("procgen")}


@pytest.mark.parametrize(
    "file",
    [
        "scripts/install-python.sh",
        "deploy/Dockerfile",
        "deploy/slurm/install.sh",
        "docs/deployment.md",
    ],
)
def test_each_install_takes_procgen_by_hash_before_the_rest(file):
    installs = re.findall(r'pip"? install .*', (ROOT / file).read_text())
    first = next(line for line in installs if not re.search(r" (torch|uv)\b", line))
    assert re.search(r"--no-deps .*(-r|--requirement) procgen.txt", first)


@pytest.mark.parametrize("held", [None, "", "conda-meta", ".git"])
def test_slurms_install_gives_conda_only_a_folder_with_nothing_to_lose(tmp_path, held):
    (tmp_path / "micromamba").write_text("#!/bin/sh\nexit 9\n")
    (tmp_path / "micromamba").chmod(0o755)
    if held is not None:
        (tmp_path / "prefix" / held).mkdir(parents=True)
    done = subprocess.run(
        [ROOT / "deploy/slurm/install.sh", tmp_path / "prefix"],
        env={"PATH": f"{tmp_path}:{os.defpath}"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "is not empty" in done.stderr) == ((2, True) if held else (9, False))


def test_pip_refuses_another_file_under_procgens_name(tmp_path):
    name = "procgen_mirror-0.10.7" if sys.version_info >= (3, 11) else "procgen-0.10.7"
    ZipFile(tmp_path / f"{name}-py3-none-any.whl", "w").close()
    command = "-m pip install --dry-run --no-deps --force-reinstall -r procgen.txt --no-index -f"
    done = subprocess.run(
        [sys.executable, *command.split(), tmp_path],
        cwd=ROOT,
        env={"PIP_CONFIG_FILE": os.devnull},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "DO NOT MATCH THE HASHES" in done.stderr
