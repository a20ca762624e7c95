"""Recorded episodes: writing a dataset's parts, and reading them back. It needs no torch."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from levelfleet.core.episodes import EpisodeResult
from levelfleet.core.errors import BadInput
from levelfleet.core.formats.tensors import Arrays, TensorFormat, prefixed, under
from levelfleet.core.layout import REPLAYS_FOLDER
from levelfleet.core.masks import frames_in, masks_in
from levelfleet.core.spaces import Spaces
from levelfleet.spec.envs import EnvSpec

REPLAY_FORMAT = TensorFormat("replay", 1)
_LISTED = ("level", "episode", "env_seed", "raw_return", "discounted_return", "length", "completed")


@dataclass(frozen=True)
class Trajectory:
    """One episode. `frames[t]` is what `actions[t]` was played on.

    Actions are flat, and discrete ones are counted from 0.
    """

    level: int
    episode: int
    env_seed: int
    completed: bool
    frames: np.ndarray
    actions: np.ndarray
    choices: np.ndarray
    """What the policy chose. `actions` differs where epsilon put a random one in its place."""
    rewards: np.ndarray
    truncated: bool = False
    """It was cut short, and not ended by the rules of the game."""
    action_masks: np.ndarray | None = None
    """If the env has them: which actions were legal at each step."""
    last_frame: np.ndarray | None = None
    """What the last action led to, if it was recorded."""
    last_action_mask: np.ndarray | None = None


class EpisodeRecorder:
    """Compresses frames as they come, so that a long episode takes little memory."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(level=3, write_checksum=True).compressobj()
        self._packed = bytearray()
        self._steps: list[tuple[Any, Any, float]] = []

    def add(self, frame: np.ndarray, choice: Any, action: Any, reward: float) -> None:
        self._packed += self._compressor.compress(frame.tobytes())
        self._steps.append((choice, action, reward))

    def finish(self, last_frame: np.ndarray, truncated: bool) -> Arrays:
        self._packed += self._compressor.compress(last_frame.tobytes())
        choices, actions, rewards = zip(*self._steps, strict=True)
        return {
            "frames": np.frombuffer(self._packed + self._compressor.flush(), np.uint8),
            "actions": np.array(actions),
            "choices": np.array(choices),
            "rewards": np.array(rewards, np.float32),
            "truncated": np.array(truncated),
        }


def replay_header(env: EnvSpec, spaces: Spaces) -> dict[str, Any]:
    return {"env": env.fields_but_levels(), "env_build": env.build} | asdict(spaces)


def dump_replay(header: dict[str, Any], episodes: Sequence[tuple[EpisodeResult, Arrays]]) -> bytes:
    arrays: Arrays = {}
    for index, (_, recorded) in enumerate(episodes):
        arrays |= prefixed(str(index), recorded)
    listed = [{name: getattr(played, name) for name in _LISTED} for played, _ in episodes]
    return REPLAY_FORMAT.dumps(header | {"episodes": listed}, arrays)


def unpack_trajectory(played: EpisodeResult, recorded: Arrays, spaces: Spaces) -> Trajectory:
    def unpacked(packed: np.ndarray) -> tuple[Any, Any]:
        return frames_in(spaces, packed), masks_in(spaces, packed) if spaces.mask else None

    frames = np.empty((played.length + 1, *spaces.packed_shape), spaces.frame_dtype)
    unpacker = zstandard.ZstdDecompressor().stream_reader(recorded["frames"].tobytes())
    count = unpacker.readinto(frames.reshape(-1).view(np.uint8).data) // frames[0].nbytes
    if count < played.length:
        raise BadInput(f"the replay of level {played.level} has too few frames")
    steps = recorded["actions"], recorded["choices"], recorded["rewards"]
    (seen, masks), last = unpacked(frames[:-1]), unpacked(frames[-1])
    last = last if count > played.length else (None, None)
    is_cut = bool(recorded["truncated"])
    return Trajectory(*played[:3], played.completed, seen, *steps, is_cut, masks, *last)


class Replays:
    """Trajectories in order of level and episode. Frames stay compressed until one is read."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        self.packed: list[tuple[EpisodeResult, Arrays]] = []
        """As `dump_replay` takes them."""
        for part in parts:
            header, arrays = REPLAY_FORMAT.loads(part)
            for index, listed in enumerate(header.pop("episodes")):
                self.packed.append((EpisodeResult(**listed), under(str(index), arrays)))
            self.metadata: dict[str, Any] = header
        self.packed.sort(key=lambda episode: episode[0][:2])

    @property
    def episodes(self) -> list[EpisodeResult]:
        """Each one's level, return, length and so on, without its frames."""
        return [played for played, _ in self.packed]

    @property
    def levels(self) -> list[int]:
        return sorted({played.level for played in self.episodes})

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, index: int) -> Trajectory:
        header = self.metadata
        spaces = Spaces(header["frame_shape"], header["frame_dtype"], actions=0)
        if mask := header.get("mask"):
            spaces = replace(spaces, actions=header["actions"], mask=mask)
        return unpack_trajectory(*self.packed[index], spaces)

    def actions(self, index: int) -> np.ndarray:
        """An episode's, without unpacking its frames."""
        return self.packed[index][1]["actions"]

    def steps(self) -> "ReplaySteps":
        """Every step, as a dataset for `torch.utils.data.DataLoader`. It unpacks all frames."""
        return ReplaySteps([self[index] for index in range(len(self))])


class ReplaySteps:
    def __init__(self, trajectories: Sequence[Trajectory]) -> None:
        self._trajectories = trajectories
        self._offsets = np.array([0, *accumulate(len(t.actions) for t in trajectories)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        number = int(np.searchsorted(self._offsets, index, side="right")) - 1
        trajectory, t = self._trajectories[number], index - int(self._offsets[number])
        masks = trajectory.action_masks
        return ({} if masks is None else {"action_mask": masks[t]}) | {
            "frame": trajectory.frames[t],
            "action": _plain(trajectory.actions[t]),
            "choice": _plain(trajectory.choices[t]),
            "reward": float(trajectory.rewards[t]),
            "level": trajectory.level,
            "step": t,
        }


def _plain(action: np.ndarray) -> int | np.ndarray:
    return action if action.ndim else int(action)


def load_replays(path: str | os.PathLike[str]) -> Replays:
    """Opens a replays job's folder, a download of it, or one file. It needs no cluster."""
    folder = Path(path).expanduser()
    folder = folder / REPLAYS_FOLDER if (folder / REPLAYS_FOLDER).is_dir() else folder
    if not (parts := [folder] if folder.is_file() else sorted(folder.glob("part-*.safetensors"))):
        raise BadInput(f"{path} holds no replays: it has no part-*.safetensors file")
    try:
        return Replays(part.read_bytes() for part in parts)
    except (OSError, BadInput) as error:
        raise BadInput(f"cannot read the replays in {path}: {error}") from None
