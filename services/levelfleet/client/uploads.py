"""Puts uploads in the place of the local policy files that a spec names."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from levelfleet.errors import BadInput, SpecError
from levelfleet.spec import JobSpec, SpecSource, load_spec
from levelfleet.spec.references import is_local_file


def load_for_cluster(source: SpecSource, overrides: Iterable[str] | Mapping[str, Any]) -> JobSpec:
    """Resolves a spec, and finds its policy files: from here, or else from the spec's folder."""
    spec = load_spec(source, overrides)
    folder = Path(source).expanduser().parent if isinstance(source, str | os.PathLike) else Path()

    def locate(name: str) -> str:
        for path in (Path(os.path.expanduser(name)), folder / name):  # noqa: PTH111
            if os.path.isfile(path):  # noqa: PTH113 (these two never raise)
                return str(path.absolute())
        raise SpecError(f"policy: there is no file {name[:200]}")

    return _with_policies(spec, locate)


def with_uploads(spec: JobSpec, upload: Callable[[bytes], str]) -> JobSpec:
    @cache
    def send(path: str) -> str:
        try:
            return upload(Path(path).read_bytes())
        except (OSError, BadInput) as error:
            reason = getattr(error, "strerror", None) or error
            raise SpecError(f"policy: cannot use {path[:200]}: {reason}") from None

    return _with_policies(spec, send)


def _with_policies(spec: JobSpec, replace: Callable[[str], str]) -> JobSpec:
    data = spec.to_dict()
    jobs = [job for job in (data, *data.get("jobs", {}).values()) if "policy" in job]
    local = [job for job in jobs if is_local_file(job["policy"])]
    for job in local:
        job["policy"] = replace(job["policy"])
    return load_spec(data) if local else spec
