"""The file that `play` records to."""

import os

from levelfleet.core.episodes import EpisodeResult
from levelfleet.core.errors import BadInput
from levelfleet.core.files import output_path, output_writer
from levelfleet.core.formats.tensors import Arrays
from levelfleet.envs.replays import dump_replay, load_replays, replay_header
from levelfleet.spec.envs import EnvSpec, stored_env


class ReplayFile:
    """It keeps the episodes that it already holds, and is whole after each new one."""

    def __init__(self, out: str | os.PathLike[str], env: EnvSpec) -> None:
        self.path = output_path(out, (".safetensors",))
        self._header, self._episodes = replay_header(env, env.spaces), []
        if self.path.exists():
            stored = load_replays(self.path)
            theirs = stored_env(stored.metadata["env"]).without_levels()
            if (theirs, stored.metadata["env_build"]) != (env.without_levels(), env.build):
                raise BadInput(f"{self.path} was recorded in another env; choose another file")
            self._episodes = stored.packed

    def __len__(self) -> int:
        return len(self._episodes)

    def add(self, played: EpisodeResult, recorded: Arrays) -> None:
        earlier = [other.episode for other, _ in self._episodes if other.level == played.level]
        self._episodes.append((played._replace(episode=max(earlier, default=-1) + 1), recorded))
        with output_writer(self.path) as file:
            file.write(dump_replay(self._header, self._episodes))
