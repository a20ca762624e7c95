"""Picks an export's format by its path."""

import os
from pathlib import Path

from levelfleet.errors import BadInput
from levelfleet.files import output_path, output_writer
from levelfleet.media.subjects import Subject

_FORMATS = (".onnx", ".parquet", ".safetensors", "")


def export(
    subject: Subject, out: str | os.PathLike[str], level: int | None = None, skill: int = 0
) -> Path:
    path = output_path(out, _FORMATS)
    if subject.replays:
        from levelfleet.exporting.offline_data import write_offline_data

        if path.suffix.lower() not in (".parquet", ""):
            raise BadInput(f"{subject.name} holds replays, which export to .parquet")
        with output_writer(path := path if path.suffix else path / "replays.parquet") as file:
            write_offline_data(subject.replays(), subject.env, level, file)
        return path
    if (extension := path.suffix.lower()) == ".parquet":
        raise BadInput(f"{subject.name} has no replays; record some with a job of kind: replays")
    policy = subject.policy_for(subject.levels(level)[0])
    if not extension:
        from levelfleet.exporting.rl_module import write_rl_module

        write_rl_module(policy, skill, path)
        return path
    with output_writer(path) as file:
        if extension == ".onnx":
            from levelfleet.exporting.onnx_model import onnx_model

            policy = onnx_model(policy, skill)
        file.write(policy)
    return path
