"""Writes the gRPC stubs for protos/ into the package. With --check, only compares them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos/levelfleet/v1"
PACKAGE = "levelfleet/transport/v1"


def generate(out: Path) -> None:
    kinds = ("python", "grpc_python", "mypy")
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PACKAGE}={PROTOS}"]
    command += [f"--{kind}_out={'quiet:' * (kind == 'mypy')}{out}" for kind in kinds]
    command += [f"{PACKAGE}/{proto.name}" for proto in sorted(PROTOS.glob("*.proto"))]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, check=True, env=os.environ | {"PATH": path})


def stubs(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / PACKAGE).glob("*_pb2*.py*")}


if __name__ == "__main__":
    if "--check" not in sys.argv:
        generate(ROOT / "services")
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        if stubs(Path(folder)) != stubs(ROOT / "services"):
            sys.exit("The stubs differ from protos/. Run: make stubs")
