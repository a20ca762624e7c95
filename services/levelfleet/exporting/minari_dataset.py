"""Replays as a Minari dataset.

Minari's own writer turns images, and any other bytes with several axes, into lossy JPEG. So the
episodes are written here, with images as PNG, which its reader opens just as well.
"""

import io
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import minari
import numpy as np
from gymnasium.spaces import Box, Dict
from minari.dataset.minari_storage import MinariStorage, is_image_space
from minari.storage import get_dataset_path
from PIL import Image

from levelfleet.core.actions import to_env
from levelfleet.core.errors import BadInput
from levelfleet.core.files import user_path
from levelfleet.core.masks import MASK_KEY
from levelfleet.envs.as_gymnasium import GymnasiumEnv, gymnasium_env
from levelfleet.envs.replays import Trajectory
from levelfleet.exporting.offline_data import episodes_of, masks_at, observations_at
from levelfleet.exporting.subjects import Subject
from levelfleet.spec.envs import EnvSpec, stored_env

_ID = re.compile(r"([-\w]{3,100}/){0,8}[-\w]{1,100}-v\d{1,9}", re.ASCII)


def write_minari(
    subject: Subject, dataset_id: str, root: str | os.PathLike[str] | None, level: int | None
) -> Path:
    """`root` is the folder of datasets, by default Minari's own."""
    if not subject.replays:
        raise subject.lacks_replays()
    if not _ID.fullmatch(dataset_id):
        raise BadInput(f"{dataset_id[:100]!r} is not a Minari id; write it as maze/experts-v0")
    episodes = episodes_of(replays := subject.replays(), level)
    levels = sorted({replays.packed[index][0].level for index in episodes})
    # The replay's own env says whether it was played with masks.
    env = stored_env(replays.metadata["env"] | {"levels": "all" if levels[0] < 0 else levels})
    try:
        root = user_path(get_dataset_path() if root is None else root)
        if os.path.lexists(folder := root / dataset_id):
            raise BadInput(f"{folder} exists; give another version, or delete it first")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            (whole := Path(scratch, "dataset")).mkdir()
            storage, steps = _new_storage(whole / "data", env), 0
            with h5py.File(whole / "data/main_data.hdf5", "w", track_order=True) as file:
                for number, index in enumerate(episodes):
                    _add_episode(file, number, trajectory := replays[index], env, storage)
                    steps += len(trajectory.actions)
            totals = {"total_episodes": len(episodes), "total_steps": steps}
            storage.update_metadata(_about(dataset_id, env) | totals)
            storage.update_metadata({"dataset_size": storage.get_size()})
            whole.rename(folder)
        for namespace in Path(dataset_id).parents[:-1]:
            if not (marker := root / namespace / "namespace_metadata.json").exists():
                marker.write_text("{}")
    except OSError as error:
        raise BadInput(f"cannot write {dataset_id}: {error}") from None
    return folder


def _new_storage(path: Path, env: EnvSpec) -> Any:
    fields = env.model_dump(mode="json")
    entry_point = f"{gymnasium_env.__module__}:{gymnasium_env.__name__}"
    name = re.sub(r"\W", "_", env.game)
    spec = gymnasium.envs.registration.EnvSpec(
        f"levelfleet/{name}-v0", entry_point, kwargs={"env": fields.pop("id")} | fields
    )
    view = GymnasiumEnv(env)
    return MinariStorage.new(path, _lossless(view.observation_space), view.action_space, spec)


def _lossless(space: Any) -> Any:
    """Minari takes some arrays of bytes for images that no image file can give back."""
    if isinstance(space, Dict):
        return Dict({key: _lossless(inner) for key, inner in space.items()})
    if is_image_space(space) and space.shape[2:] not in ((), (2,), (3,), (4,)):
        return Box(0, 255, space.shape, np.int16)
    return space


def _about(dataset_id: str, env: EnvSpec) -> dict[str, Any]:
    about: dict[str, Any] = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    about["description"] = f"Episodes of {env.id}, recorded by Levelfleet."
    if ends := env.score_range(env.game, env.score_mode):
        about["ref_min_score"], about["ref_max_score"] = ends
    return about


def _add_episode(
    file: Any, number: int, trajectory: Trajectory, env: EnvSpec, storage: Any
) -> None:
    steps = np.arange(len(trajectory.actions) + 1)
    is_last = steps[1:] == steps[-1]
    observations, masks = observations_at(trajectory, env, steps), masks_at(trajectory, steps)
    infos = {"level": np.full(len(steps), trajectory.level)}
    if masks is not None:
        infos[MASK_KEY] = masks
    group = file.create_group(f"episode_{number}")
    group.attrs.update({"id": number, "total_steps": steps[-1], "completed": trajectory.completed})
    group.attrs["options/level"] = trajectory.env_seed  # with which `reset` starts it again
    if isinstance(space := storage.observation_space, Dict):
        for key, inner in space.items():
            _add(group, f"observations/{key}", masks if key == MASK_KEY else observations, inner)
    else:
        _add(group, "observations", observations, space)
    _add(group, "actions", to_env(env.spaces, trajectory.actions), storage.action_space)
    group["rewards"] = trajectory.rewards
    group["terminations"] = is_last & (not trajectory.truncated)
    group["truncations"] = is_last & trajectory.truncated
    for key, values in infos.items():
        group[f"infos/{key}"] = values


def _add(group: Any, name: str, values: Any, space: Any) -> None:
    if not is_image_space(space):
        packing = {"compression": "gzip", "compression_opts": 1} if values.nbytes > 2**14 else {}
        group.create_dataset(name, data=values.astype(space.dtype, copy=False), **packing)
        return
    pictures = group.create_dataset(name, len(values), h5py.vlen_dtype(np.uint8))
    for step, frame in enumerate(values):
        Image.fromarray(frame).save(picture := io.BytesIO(), "PNG", compress_level=1)
        pictures[step] = np.frombuffer(picture.getvalue(), np.uint8)
