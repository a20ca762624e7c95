"""Films episodes, one after another or side by side."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, product, repeat
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import BadInput
from levelfleet.core.files import output_path, output_writer
from levelfleet.envs.making import make_camera
from levelfleet.exporting import MAX_VIDEO_STEPS
from levelfleet.exporting.encoding import FORMATS, encode
from levelfleet.exporting.subjects import Subject
from levelfleet.policies.playing import play, policy_in
from levelfleet.spec.envs import EnvSpec

MAX_LEVELS = 64
_GRID_WIDTH = 2048
_GAP = 4


class Clip(NamedTuple):
    """An episode to film: all that a camera needs to play it again."""

    level: int
    env_seed: int
    actions: Sequence[Any] | np.ndarray
    raw_return: float | None
    """What the camera should see too, if that is known."""
    game: EnvSpec | None = None
    """Where a video shows several."""


def write_video(
    subject: Subject,
    out: str | os.PathLike[str],
    levels: Any = None,
    *,
    grid: bool = True,
    greedy: bool | None = None,
    episode: int = 0,
    seed: int = 0,
    max_steps: int = MAX_VIDEO_STEPS,
) -> Path:
    path, chosen = output_path(out, FORMATS), subject.levels(levels)
    if (count := len(chosen) * len(games := subject.env.per_game)) > MAX_LEVELS:
        hint = "; each game counts, so set env.id to fewer" * (len(games) > 1)
        raise BadInput(f"levels: a video shows at most {MAX_LEVELS}, not {count:,}{hint}")
    if max_steps < 1:
        raise BadInput("max_steps: must be at least 1")
    with output_writer(path) as file:
        clips = []
        for game, level in product(games, chosen):
            clip = clip_of(replace(subject, env=game), level, episode, greedy, seed, max_steps)
            clips.append(clip._replace(game=game) if len(games) > 1 else clip)
        film(games[0], clips, file, path.suffix.lower(), grid)
    return path


def clip_of(
    subject: Subject,
    level: int,
    episode: int = 0,
    greedy: bool | None = None,
    seed: int = 0,
    max_steps: int = MAX_VIDEO_STEPS,
) -> Clip:
    """A stored episode; or else the policy's; or else the best route that search has found."""
    if subject.replays:
        replays = subject.replays()
        for index, played in enumerate(replays.episodes):
            if played[:2] == (level, episode):
                known = played.raw_return if played.length <= max_steps else None
                return Clip(level, played.env_seed, replays.actions(index)[:max_steps], known)
        raise BadInput(f"{subject.name} has no episode {episode} of level {level}")
    policy = subject.policy(level)
    if not policy and (route := subject.route(level)):
        return Clip(level, level, list(route[:max_steps]), None)
    if not (policy or subject.is_random):
        raise subject.lacks_policy(level)
    settings = PlaySettings(seed, subject.is_expert if greedy is None else greedy)
    return play_clip(policy, subject.env, Start(level, episode), settings, max_steps)


def play_clip(
    policy: bytes,
    env: EnvSpec,
    start: Start,
    settings: PlaySettings,
    max_steps: int,
    check_stop: Callable[[], None] = lambda: None,
) -> Clip:
    cap = min(env.max_episode_steps or max_steps, max_steps)
    env = env.model_copy(update={"max_episode_steps": cap})
    player = policy_in(policy) if policy else None
    ((played, recorded),) = play(player, env, [start], settings, check_stop, record=True)
    return Clip(start.level, played.env_seed, recorded["actions"], played.raw_return)


def film(
    env: EnvSpec,
    clips: Sequence[Clip],
    file: BinaryIO,
    extension: str,
    grid: bool = True,
    check_stop: Callable[[], None] = lambda: None,
) -> None:
    camera = make_camera(env, clips[0].env_seed)
    rate, (height, width) = camera.render_fps, camera.render().shape[:2]
    columns = math.ceil(math.sqrt(len(clips))) if grid else 1
    scale = min(max(512 // max(height, width), 1), _GRID_WIDTH / (columns * width))
    size = (int(width * scale) // 2 * 2, int(height * scale) // 2 * 2)
    episodes = [_pictures_of(env, clip, size, len(clips) > 1, check_stop) for clip in clips]
    scenes = [_side_by_side(episodes, columns)] if grid else episodes
    pause = math.ceil(rate / 2)
    encode(chain.from_iterable(_held(scene, pause) for scene in scenes), rate, file, extension)


def _pictures_of(
    env: EnvSpec,
    clip: Clip,
    size: tuple[int, int],
    is_labelled: bool,
    check_stop: Callable[[], None],
) -> Iterator[np.ndarray]:
    label = f"{clip.game.game} {clip.level}" if clip.game else str(clip.level)
    env = clip.game or env
    camera, font = make_camera(env, clip.env_seed), ImageFont.load_default(max(size[0] // 18, 11))
    for action in clip.actions:
        check_stop()
        image = Image.fromarray(camera.render())
        filters = Image.Resampling
        image = image.resize(size, filters.NEAREST if size[0] > image.width else filters.BOX)
        if is_labelled:
            ImageDraw.Draw(image).text(
                (6, 4), label, "white", font, stroke_width=2, stroke_fill="black"
            )
        yield np.asarray(image)
        if (step := camera.step(np.array([action]))).ended[0]:
            break
    seen = float(step.returns[0])
    if clip.raw_return is not None and not math.isclose(seen, clip.raw_return, abs_tol=1e-3):
        warnings.warn(
            f"level {clip.level} returned {clip.raw_return:g}, but {seen:g} when it was filmed: "
            "this build of the env does not repeat that episode",
            stacklevel=1,
        )


def _side_by_side(episodes: Sequence[Iterator[np.ndarray]], columns: int) -> Iterator[np.ndarray]:
    """An episode that has ended keeps its last picture."""
    canvas = None
    while news := [
        (n, p) for n, episode in enumerate(episodes) if (p := next(episode, None)) is not None
    ]:
        height, width = news[0][1].shape[:2]
        if canvas is None:
            rows = math.ceil(len(episodes) / columns)
            shape = (rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, 3)
            canvas = np.zeros(shape, np.uint8)
        for place, picture in news:
            top, left = place // columns * (height + _GAP), place % columns * (width + _GAP)
            canvas[top : top + height, left : left + width] = picture
        yield canvas.copy()


def _held(pictures: Iterator[np.ndarray], pause: int) -> Iterator[np.ndarray]:
    """Lingers on the last, so that an ending can be seen before the next begins."""
    for picture in pictures:
        yield picture
    yield from repeat(picture, pause)
