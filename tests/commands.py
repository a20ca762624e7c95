"""Runs commands in this process, which spares each the import of torch."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from levelfleet.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def attempt(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    argv = ["levelfleet", *map(str, arguments)]
    with patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
    return Outcome(status, out.getvalue(), err.getvalue())


def succeeds(*arguments):
    outcome = attempt(*arguments)
    assert outcome.status == 0, outcome
    return outcome.out


def refusal(*arguments):
    outcome = attempt(*arguments)
    assert outcome.status == 2, outcome
    return outcome.err
