"""How one job names another's output: by id or name, or in a pipeline as `$name`."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from levelfleet.core.errors import BadInput, UnknownJob
from levelfleet.core.layout import JOB_ID
from levelfleet.spec.values import blame, whole_number

RANDOM = "random"
UPLOAD_PREFIX = "upload:"
UPLOAD = UPLOAD_PREFIX + "[0-9a-f]{64}"
"""A pattern."""

_UPLOAD = re.compile(UPLOAD)
_JOB = re.compile("(" + JOB_ID + r"|\$[a-z0-9_.-]{1,80})(?:@(.{1,40}))?")
_NO_NAME = re.compile(rf"{_JOB.pattern}|{RANDOM}|{UPLOAD_PREFIX}.*|.*\.safetensors")


class Reference(NamedTuple):
    field: str
    job: str
    steps: int | None = None
    """For a policy from the middle of training."""

    def __str__(self) -> str:
        return "that file" if self.job.startswith(UPLOAD_PREFIX) else f"job {self.job}"


def read_reference(field: str, value: Any) -> Reference | None:
    if field.endswith((".replays", "init_from")) and _UPLOAD.fullmatch(str(value)):
        return Reference(field, value)  # it stands for the job that could have made it
    if not (match := _JOB.fullmatch(str(value).strip().lower())):
        return None
    return Reference(field, match[1], whole_number(match[2]) if match[2] else None)


def references_in(spec: dict[str, Any], fields: Iterable[str]) -> list[Reference]:
    found: list[Reference] = []
    for field, section, key in _places(spec, fields):
        values = section[key] if isinstance(section[key], list) else [section[key]]
        found += filter(None, (read_reference(field, value) for value in values))
    return found


def replace_references(
    spec: dict[str, Any], fields: Iterable[str], jobs_for: Callable[[str], list[str]]
) -> None:
    """Rewrites each reference in place. Several jobs for one make a list."""
    for field, section, key in _places(spec, fields):
        values = section[key] if isinstance(section[key], list) else [section[key]]
        replaced = []
        for value in values:
            if reference := read_reference(field, value):
                suffix = "" if reference.steps is None else f"@{reference.steps}"
                replaced += [job + suffix for job in jobs_for(reference.job)]
            else:
                replaced.append(value)
        is_list = isinstance(section[key], list) or len(replaced) > 1
        section[key] = replaced if is_list else replaced[0]


def replace_names(spec: dict[str, Any], fields: Iterable[str], id_of: Callable[[str], str]) -> None:
    """Puts ids in place of names, and of the starts of ids. What names no job is left as it is."""

    def replaced(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(replaced, value))
        text = str(value).strip()
        if isinstance(value, str | int) and not _NO_NAME.fullmatch(text.lower()):
            name, _, steps = text.rpartition("@")
            with suppress(UnknownJob):
                return id_of(text)
            with suppress(UnknownJob):
                return f"{id_of(name)}@{steps}" if name else value
        return value

    for field, section, key in _places(spec, fields):
        with blame(field):
            section[key] = replaced(section[key])


def local_files(
    spec: dict[str, Any], fields: Iterable[str]
) -> list[tuple[str, dict[str, Any], str]]:
    """Each field that names a file, which a client has to upload; its section; and its key."""
    return [
        (field, section, key)
        for field, section, key in _places(spec, fields)
        if str(section[key]).lower().endswith(".safetensors") and not _JOB.fullmatch(section[key])
    ]


def find_file(name: str, folder: Path) -> Path:
    """Here, or else in the spec's folder."""
    for path in (Path(os.path.expanduser(name)), folder / name):  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113 (these two never raise)
            return path.absolute()
    raise BadInput(f"there is no file {name[:200]}")


def _places(
    section: Any, fields: Iterable[str], prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Those of the dotted `fields` that are set. A * stands for any section."""
    for field in fields if isinstance(section, dict) else ():
        first, _, rest = field.partition(".")
        for key in list(section) if first == "*" else [first]:
            if rest:
                yield from _places(section.get(key), [rest], f"{prefix}{key}.")
            elif section.get(key) is not None:
                yield prefix + key, section, key


def _job_id(value: Any) -> str:
    if not (reference := read_reference("", value)) or reference.steps is not None:
        raise ValueError(
            f"{str(value)[:60]!r} is not a job's id or name; `levelfleet jobs` lists them, and in "
            "a pipeline another job is $its_name"
        )
    return reference.job


def _policy(value: Any, may_be_random: bool = True) -> str:
    if reference := read_reference("", value):
        return reference.job + ("" if reference.steps is None else f"@{reference.steps}")
    text = str(value).strip()
    if (may_be_random and text.lower() == RANDOM) or _UPLOAD.fullmatch(text):
        return text.lower()
    if not text.lower().endswith(".safetensors") or text.startswith(UPLOAD_PREFIX):
        raise ValueError(
            f"{text[:60]!r} is not a policy; write a job's id or name, ID@STEPS, the path of a "
            f".safetensors file{', or random' * may_be_random}"
        )
    return text


def _replays(value: Any) -> str:
    text = str(value).strip()
    is_file = text.lower().endswith(".safetensors") and not text.startswith(UPLOAD_PREFIX)
    return text if is_file or _UPLOAD.fullmatch(text) else _job_id(value)


ReplaysSource = Annotated[str, BeforeValidator(_replays)]
JobId = Annotated[str, BeforeValidator(_job_id)]
PolicySource = Annotated[str, BeforeValidator(lambda value: _policy(value))]
TrainedPolicy = Annotated[str, BeforeValidator(lambda value: _policy(value, may_be_random=False))]
