"""Puts uploads in the place of the local policy and replay files that a spec names."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.spec.base import JobSpec
from levelfleet.spec.job import SpecSource, load_spec
from levelfleet.spec.references import local_files
from levelfleet.spec.values import blame


def load_for_cluster(source: SpecSource, overrides: Iterable[str] | Mapping[str, Any]) -> JobSpec:
    """Resolves a spec, and finds the files that it names: here, or else in the spec's folder."""
    spec = load_spec(source, overrides)
    folder = Path(source).expanduser().parent if isinstance(source, str | os.PathLike) else Path()

    def locate(name: str) -> str:
        for path in (Path(os.path.expanduser(name)), folder / name):  # noqa: PTH111
            if os.path.isfile(path):  # noqa: PTH113 (these two never raise)
                return str(path.absolute())
        raise BadInput(f"there is no file {name[:200]}")

    return _with_files(spec, locate)


def with_uploads(spec: JobSpec, upload: Callable[[bytes], str]) -> JobSpec:
    @cache
    def send(path: str) -> str:
        try:
            return upload(Path(path).read_bytes())
        except (OSError, BadInput) as error:
            reason = getattr(error, "strerror", None) or error
            raise BadInput(f"cannot use {path[:200]}: {reason}") from None

    return _with_files(spec, send)


def _with_files(spec: JobSpec, replace: Callable[[str], str]) -> JobSpec:
    data = spec.to_dict()
    places = local_files(data, spec.sources)
    for key, child in spec.children.items():
        places += local_files(data["jobs"][key], child.sources)
    for field, section, key in places:
        with blame(field):
            section[key] = replace(section[key])
    return load_spec(data) if places else spec
