"""Carries out deploy/Dockerfile in a clean debootstrap root, and runs a job there. Needs root.

For machines without a Docker engine. Only the instructions that the file uses are understood.
"""

import argparse
import shutil
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
JOB = "levelfleet run examples/starpilot-ppo.yaml --set steps=1 --set algorithm.rollout=8"


def instructions() -> list[list[str]]:
    text = (REPOSITORY / "deploy/Dockerfile").read_text().replace("\\\n", "")
    return [line.split(maxsplit=1) for line in text.splitlines() if line and line[0] != "#"]


class Image:
    def __init__(self, root: Path, lent: list[Path]) -> None:
        self.root, self._lent = root, lent
        self.variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        self.folder, self.user = "/", "0:0"

    def run(self, script: str, offline: bool = False) -> None:
        print(f"RUN {script}", flush=True)
        sandbox = ["bwrap", "--bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        sandbox += ["--perms", "1777", "--tmpfs", "/dev/shm", "--chdir", self.folder]
        sandbox += ["--unshare-pid", *["--unshare-net"] * offline]
        for path in self._lent:
            sandbox += ["--ro-bind", path, path]
        uid, gid = self.user.split(":")
        as_user = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        subprocess.run([*sandbox, *as_user, "sh", "-ec", script], env=self.variables, check=True)

    def copy(self, *names: str) -> None:
        *sources, target = names
        destination = self.root / self.folder.lstrip("/") / target
        destination.parent.mkdir(parents=True, exist_ok=True)
        for source in (REPOSITORY / name for name in sources):
            if source.is_dir():
                shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.egg-info"))
            else:
                shutil.copy(source, destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--lend", action="append", default=[], type=Path, help="a file or folder")
    options = parser.parse_args()
    given = dict(pair.split("=", 1) for pair in options.build_arg)
    image = Image(options.root.resolve(), options.lend)
    image.variables |= given
    for word, rest in instructions():
        if word == "FROM":
            subprocess.run(["debootstrap", "--variant=minbase", "bookworm", image.root], check=True)
        elif word in ("ENV", "ARG"):
            name, value = rest.split("=", 1)
            image.variables[name] = given.get(name, value)
        elif word == "WORKDIR":
            image.folder = rest
            (image.root / rest.lstrip("/")).mkdir(parents=True, exist_ok=True)
        elif word == "COPY":
            image.copy(*rest.split())
        elif word == "RUN":
            image.run(rest)
        elif word == "USER":
            image.user, image.variables["HOME"] = rest, "/home/levelfleet"
    image.run(f"python -c 'import torch; print(torch.__version__)' && {JOB}", offline=True)


if __name__ == "__main__":
    main()
