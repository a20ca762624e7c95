"""Rewrites constraints.txt for each Python. A pin stays for as long as pyproject.toml allows it.

Arguments go to `uv pip compile`, as in `--upgrade-package ray`.
"""

import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
PYTHONS = ("3.10", "3.11", "3.12")
HEADER = "# The versions that the tests pass with. `make pins` writes this file."
# These differ between torch's builds, and so are left to the one that is installed.
CUDA = ("cuda-", "nvidia-", "triton")


def present_pins(python: str) -> list[str]:
    """Where this Python has no pin of its own yet, it has another's."""
    pins = [Requirement(line) for line in CONSTRAINTS.read_text().splitlines() if line[0] != "#"]
    pins.sort(key=lambda pin: not pin.marker or pin.marker.evaluate({"python_version": python}))
    versions = {canonicalize_name(pin.name): pin.specifier for pin in pins}
    return [f"{name}{version}" for name, version in versions.items()]


def resolve(python: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        (output := Path(folder) / "pins.txt").write_text("\n".join(present_pins(python)))
        command = [
            "uv", "pip", "compile", "pyproject.toml", "--all-extras", "--quiet", "--no-annotate",
            "--no-header", "--python-version", python, "--python-platform", "x86_64-manylinux_2_28",
            "--output-file", str(output), *sys.argv[1:],
        ]  # fmt: skip
        subprocess.run(command, cwd=ROOT, check=True)
        lines = output.read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith(CUDA))


def pin(name: str, version: str, pythons: list[str]) -> str:
    bounds = [] if pythons[0] == PYTHONS[0] else [f'python_version >= "{pythons[0]}"']
    # A client on a later Python has the last one's pins, but cannot have NumPy 1.
    if pythons[-1] != PYTHONS[-1] or name == "numpy":
        bounds.append(f'python_version <= "{pythons[-1]}"')
    return f"{name}=={version}; {' and '.join(bounds)}".removesuffix("; ")


def main() -> None:
    resolved = {python: resolve(python) for python in PYTHONS}
    lines = [HEADER]
    for name in sorted(set().union(*resolved.values())):
        versions = {python: pins.get(name) for python, pins in resolved.items()}
        for version, pythons in groupby(PYTHONS, versions.get):
            if version:
                lines.append(pin(name, version, list(pythons)))
    CONSTRAINTS.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
