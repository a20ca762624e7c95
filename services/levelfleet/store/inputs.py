"""Files that clients upload, and the files that a job takes from other jobs.

A job's inputs are linked into its own folder when it starts, so it does not matter what becomes of
their source afterwards.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from levelfleet.code.snapshot import Snapshot
from levelfleet.core.episodes import EpisodeResult
from levelfleet.core.errors import BadInput
from levelfleet.core.files import write_atomically, write_json
from levelfleet.core.formats.code import CODE_FORMAT, load_code
from levelfleet.core.formats.policy import (
    CHECKPOINT_FORMAT,
    POLICY_FORMAT,
    levels_trained_on,
    policy_weights,
)
from levelfleet.core.formats.tensors import under
from levelfleet.core.layout import CODE_NAME, DIFF_NAME, INPUTS_INDEX, inputs_folder
from levelfleet.core.levels import UNSEEDED
from levelfleet.envs.replays import REPLAY_FORMAT
from levelfleet.spec.base import JobSpec, StandIn
from levelfleet.spec.code import CodeSpec
from levelfleet.spec.envs import resolve_env, stored_env
from levelfleet.spec.job import stored_spec
from levelfleet.spec.references import RANDOM, UPLOAD_PREFIX
from levelfleet.store.folders import TaskFolder, share

MAX_UPLOAD_BYTES = 1024**3


def store_upload(home: Path, data: bytes) -> str:
    """Returns the name by which a spec refers to it."""
    if CODE_FORMAT.is_format_of(data):
        Snapshot.loads(load_code(data)[0])
    else:
        _check_tensors(data)
    name = UPLOAD_PREFIX + hashlib.sha256(data).hexdigest()
    write_atomically(upload_path(home, name), data)
    return name


def _check_tensors(data: bytes) -> None:
    is_replay = REPLAY_FORMAT.is_format_of(data)
    header = (REPLAY_FORMAT if is_replay else POLICY_FORMAT).loads(data)[0]
    try:
        _recording_spec(header) if is_replay else _check_policy(header)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        how = "recorded" if is_replay else "trained"
        raise BadInput(f"its header does not say how it was {how} ({error})") from None


def _check_policy(header: dict[str, Any]) -> None:
    resolve_env(header["env"]), levels_trained_on(header), header["algorithm"]
    if not all(0 <= int(header.get(n, 0)) < 2**63 for n in ("steps", "seed")):
        raise ValueError("its steps or its seed are out of range")


@lru_cache(maxsize=64)
def spec_of_upload(home: Path, name: str) -> JobSpec:
    """The job that could have made an uploaded file."""
    if REPLAY_FORMAT.is_format_of(data := stored_upload(home, name).read_bytes()):
        return _recording_spec(REPLAY_FORMAT.loads(data)[0])
    header = POLICY_FORMAT.loads(data)[0]
    levels = {game: str(levels) for game, levels in levels_trained_on(header).items()}
    try:
        agent = header["options"] | {"name": header["algorithm"]}
        fields = {"env": header["env"], "algorithm": agent, "network": header["network"]}
    except (KeyError, TypeError) as error:
        raise BadInput(f"its header does not say how it was trained ({error})") from None
    is_expert = not header.get("trained_levels") and len(stored_env(header["env"]).levels) == 1
    maker = stored_spec(fields | {"kind": "experts" if is_expert else "train"})
    return StandIn(levels=levels, maker=maker)


def _recording_spec(header: dict[str, Any]) -> JobSpec:
    env = dict(header["env"])
    if not stored_env(env).has_fixed_level:
        levels = sorted({EpisodeResult(**episode).level for episode in header["episodes"]})
        env["levels"] = "all" if UNSEEDED in levels else levels
    return stored_spec({"kind": "replays", "env": env, "policy": RANDOM})


def upload_path(home: Path, name: str) -> Path:
    return home / "uploads" / f"{name.removeprefix(UPLOAD_PREFIX)}.safetensors"


def stored_upload(home: Path, name: str) -> Path:
    if not (path := upload_path(home, name)).exists():
        raise BadInput("this cluster has no such upload; give the path of the file")
    return path


def keep_code(home: Path, code: CodeSpec, folders: Sequence[Path]) -> None:
    """Puts an uploaded snapshot into the folders of the jobs that run it."""
    archive, diff = load_code(stored_upload(home, code.upload).read_bytes())
    Snapshot.loads(archive, code.hash)
    files = {CODE_NAME: archive} | ({DIFF_NAME: diff} if code.commit else {})
    for name, data in files.items():
        write_atomically(folders[0] / name, data)
        for folder in folders[1:]:
            share(folders[0] / name, folder / name)


def policy_header(path: Path) -> dict[str, Any]:
    return POLICY_FORMAT.loads(path.read_bytes())[0]


def link_inputs(job_folder: Path, source: str, files: Mapping[str, Path]) -> dict[str, str]:
    """`files` is by new name. Returns their paths in the job's folder."""
    folder = inputs_folder(source)
    for name, path in files.items():
        share(path, job_folder / folder / name)
    write_json(job_folder / folder / INPUTS_INDEX, list(files))
    return {name: f"{folder}/{name}" for name in files}


def policy_at(source: TaskFolder, steps: int, update: int) -> bytes:
    """The policy after the update that reached `steps`, from a milestone or a checkpoint."""
    kept, checkpoints = source.kept_policy_steps(), source.checkpoint_steps()
    for stored in sorted({*kept, *checkpoints}):
        if stored - update < steps <= stored:
            if stored in kept:
                return source.kept_policy(stored).read_bytes()
            header = policy_header(source.policy) | {"steps": stored}
            arrays = CHECKPOINT_FORMAT.loads(source.checkpoint(stored).read_bytes())[1]
            return POLICY_FORMAT.dumps(header, policy_weights(under("agent", arrays)))
    with suppress(FileNotFoundError):  # it outlasts its checkpoint, as when that is pruned
        newest = POLICY_FORMAT.loads(data := source.policy.read_bytes())[0]["steps"]
        if newest - update < steps <= newest:
            return data
        kept.append(newest)
    stored_steps = ", ".join(map(str, sorted({*kept, *checkpoints})[-20:])) or "none"
    raise BadInput(f"there is no checkpoint of step {steps:,}; those kept are {stored_steps}")
