"""Picks an export's format by its path."""

import os
from pathlib import Path

from levelfleet.core.errors import BadInput
from levelfleet.core.files import output_path, output_writer, unused_path
from levelfleet.exporting.policy_file import write_policy
from levelfleet.exporting.subjects import Subject

_FORMATS = (".onnx", ".parquet", ".safetensors", "")


def export(
    subject: Subject,
    out: str | os.PathLike[str] | None,
    level: int | None = None,
    skill: int = 0,
    minari: str | None = None,
) -> Path:
    if minari is not None:
        from levelfleet.exporting.minari_dataset import write_minari

        return write_minari(subject, minari, out, level)
    if out is None:
        raise BadInput("name a file or a folder as out, or a dataset as minari")
    path = output_path(out, _FORMATS)
    if subject.replays:
        from levelfleet.exporting.offline_data import write_offline_data

        if path.suffix.lower() not in (".parquet", ""):
            raise BadInput(f"{subject.name} holds replays, which export to .parquet or to Minari")
        path = path if path.suffix else unused_path(path / "replays.parquet")
        with output_writer(path) as file:
            write_offline_data(subject.replays(), subject.env, level, file)
        return path
    if (extension := path.suffix.lower()) == ".parquet":
        raise subject.lacks_replays()
    if not (policy := subject.policy(level := subject.levels(level)[0])):
        raise subject.lacks_policy(level)
    if not extension:
        from levelfleet.exporting.rl_module import write_rl_module

        write_rl_module(policy, skill, path)
    elif extension == ".onnx":
        from levelfleet.exporting.onnx_model import onnx_model

        with output_writer(path) as file:
            file.write(onnx_model(policy, skill))
    else:
        write_policy(path, policy, subject.name)
    return path
