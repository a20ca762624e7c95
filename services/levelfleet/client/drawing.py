"""Draws levels for the live page, until its standard input closes.

An order is a line of JSON. The answer is a line with whether it worked and a size, then the bytes.
"""

import io
import json
import os
import sys
from functools import lru_cache

from levelfleet.client.job_folder import JobFolder
from levelfleet.core.errors import LevelfleetError
from levelfleet.exporting.pictures import first_frame
from levelfleet.exporting.subjects import Subject
from levelfleet.jobs.files import subject_of

_MOST_STEPS = 900


@lru_cache(maxsize=8)
def _subject(folder: str) -> Subject:
    return subject_of(JobFolder(folder))


def _draw(order: str, folder: str, level: int) -> bytes:
    (job := JobFolder(folder)).is_own = True
    if order == "frame":
        if frame := first_frame((subject := _subject(folder)).env, level):
            return frame
        with subject.running(job.is_trusted):
            return first_frame(subject.env, level)

    from levelfleet.exporting.video import clip_of, film

    subject, file = subject_of(job), io.BytesIO()
    with subject.running(job.is_trusted):
        film(subject.env, [clip_of(subject, level, max_steps=_MOST_STEPS)], file, ".mp4")
    return file.getvalue()


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # simulators print
    for order, folder, level in map(json.loads, sys.stdin):
        try:
            data, is_made = _draw(order, folder, level), True
        except LevelfleetError as error:
            data, is_made = str(error).encode(), False
        answers.write(json.dumps([is_made, len(data)]).encode() + b"\n" + data)
        answers.flush()


if __name__ == "__main__":
    main()
