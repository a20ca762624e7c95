"""deploy/slurm/train.sbatch, with stand-ins for Slurm's two commands."""

import os
import subprocess
import sys

import pytest

from levelfleet import Client
from levelfleet.store.home import Home
from tests.cluster.helpers import ROOT, STEADY, once, outcome_in, until, write_spec


@pytest.mark.slow
def test_sigterm_saves_and_requeues_and_the_next_run_goes_on(tmp_path, undisturbed):
    for name, body in (("squeue", "echo RUNNING"), ("scontrol", 'echo "$@" > requeued')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    home = tmp_path / "home"
    script = [ROOT / "deploy/slurm/train.sbatch", sys.prefix, write_spec(tmp_path, STEADY), home]
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}
    options = {"cwd": tmp_path, "env": os.environ | slurm}

    with subprocess.Popen(script, **options) as batch:
        until(Home(home).cluster)
        with Client(home=home) as client:
            status = once(client.job(until(client.jobs)[0].id), lambda status: status.steps > 0)
        batch.terminate()
    assert batch.returncode == 143
    assert (tmp_path / "requeued").read_text() == "requeue 42\n"

    again = subprocess.run(script, capture_output=True, text=True, check=True, **options)
    assert f"job {status.id}" in again.stderr
    assert outcome_in(status.folder) == undisturbed
