"""How soon a job with users' code starts on a warm cluster, after an edit.

Run `python -m benchmarks.own_code`. It times `examples/idea` from the call to `submit`, or from the
launch of that command, until its wrapper sees a first step.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.cells import HERE, Cells
from benchmarks.common import fresh_cluster

EDITS, SECONDS_TO_EDIT = 5, 10
CLOCK = """

class Shaping(Shaping):
    began = []

    def reward(self, reward):
        if not self.began:
            self.began.append(__import__("time").time())
            print("edit {edit} began at", *self.began)
        return super().reward(reward)
"""


def starts(by_command: bool) -> dict[str, list[float]]:
    """The first job also finds workers that have not loaded its game's images."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder, fresh_cluster() as client:
        shutil.copytree(HERE.parent / "examples/idea", folder, dirs_exist_ok=True)
        spec, idea = Path(folder, "job.yaml"), Path(folder, "idea.py")
        source = idea.read_text()
        command = [sys.executable, "-m", "levelfleet", "submit", spec, "--home", client.home]
        for edit in range(1 + EDITS):
            time.sleep(SECONDS_TO_EDIT)
            idea.write_text(source + CLOCK.format(edit=edit))
            asked = time.time()
            if by_command:
                job = client.job(subprocess.check_output(command, text=True).strip())
            else:
                job = client.submit(spec)
            found = (re.search(r"began at (\S+)", line.message) for line in job.logs(follow=True))
            seconds.append(float(next(filter(None, found))[1]) - asked)
            job.cancel()
    return {"first": seconds[:1], "edits": seconds[1:]}


def main() -> None:
    cells = Cells("own_code")
    for name in ("python", "command"):
        print(name, cells.get(name, partial(starts, by_command=name == "command")))


if __name__ == "__main__":
    main()
