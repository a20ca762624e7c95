"""Commands that show a job's work, or take it elsewhere. None needs a cluster."""

import os
import re
import warnings
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import levelfleet
from levelfleet.cli.options import AsJson, Place, complete_job_id, out_option
from levelfleet.cli.output import comparison_text, print_result, print_warnings, say, tell
from levelfleet.core.errors import BadInput, UnknownJob
from levelfleet.core.files import unused_path, user_path
from levelfleet.core.naming import is_id
from levelfleet.exporting import MAX_VIDEO_STEPS

if TYPE_CHECKING:
    from levelfleet.client.handle import JobHandle
    from levelfleet.exporting.subjects import Subject

Source = Annotated[
    str,
    Argument(
        metavar="ID",
        help="A job's id or folder, or a policy or replay file.",
        autocompletion=complete_job_id,
    ),
]
Levels = Annotated[
    str | None,
    Option("--levels", "--level", metavar="N|A-B,...", help="Levels. [default: the job's first]"),
]
Greedy = Annotated[
    bool | None, Option("--greedy/--sample", help="How it acts. [default: only experts are greedy]")
]
Seed = Annotated[int, Option(min=0, help="Of the sampled actions.")]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Runs the code of a file, a folder or a remote job.")
]
EnvChanges = Annotated[
    list[str] | None, Option("--set", metavar="env.A=VALUE", help="Changes the env.")
]


def compare(
    place: Place,
    jobs: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]JOB[,JOB]...",
            help="Evaluated jobs, pipelines or compare jobs, or folders. NAME= names a method.",
        ),
    ],
    suite: Annotated[str | None, Option(help="Which suite, where there are several.")] = None,
    interval: Annotated[
        str | None,
        Option(help="calibrated (the default), or rliable: the narrower bootstrap of papers."),
    ] = None,
    out: Annotated[
        list[str] | None,
        out_option("A table as .tex, .md or .csv, or figures as .pdf, .svg or .png. Repeatable."),
    ] = None,
    figure: Annotated[
        str | None, Option(help="Draws only iqm (over steps) or profiles. [default: both]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare methods over seeds and games: IQM, optimality gap, probability of improvement."""
    from levelfleet.client.comparing import compare_jobs
    from levelfleet.web.comparison_files import check_outputs, write_comparison

    check_outputs(out or (), figure)
    named = [pair for argument in jobs for pair in _methods_and_jobs(argument, place)]
    comparison = compare_jobs(named, suite, interval)
    print_warnings(comparison.warnings)
    print_result(asdict(comparison), comparison_text(comparison), as_json)
    for path in out or ():
        say(f"wrote {write_comparison(comparison, path, figure)}")


def report(
    place: Place,
    jobs: Annotated[
        list[str],
        Argument(metavar="ID...", help="Ids of jobs, or folders.", autocompletion=complete_job_id),
    ],
    out: Annotated[
        str | None, out_option(".html, .svg, .png, .pdf or .csv [default: report.html]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a self-contained page on some jobs, or their plots."""
    out = _or_default(out, "report.html")
    opened = [levelfleet.open_job(job, *place) for job in jobs]
    _announce(levelfleet.write_report(opened, out), as_json)


def video(
    place: Place,
    source: Source,
    out: Annotated[str | None, out_option(".mp4 or .gif [default: video.mp4]")] = None,
    levels: Levels = None,
    grid: Annotated[bool, Option("--grid/--in-turn", help="How several levels are shown.")] = True,
    greedy: Greedy = None,
    episode: Annotated[int, Option(min=0, help="Which of a level's episodes.")] = 0,
    seed: Seed = 0,
    max_steps: Annotated[int, Option(min=1, help="Where an episode is cut.")] = MAX_VIDEO_STEPS,
    changes: EnvChanges = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Film a policy or a stored replay."""
    out = _or_default(out, "video.mp4")
    subject, running = _subject(source, place, trust_code)

    from levelfleet.exporting.video import write_video

    with running, warnings.catch_warnings(record=True) as found:
        path = write_video(
            subject.varied(changes or ()), out, levels,
            grid=grid, greedy=greedy, episode=episode, seed=seed, max_steps=max_steps,
        )  # fmt: skip
    print_warnings(str(each.message) for each in found if each.category is UserWarning)
    _announce(path, as_json)


def export(
    place: Place,
    source: Source,
    out: Annotated[
        str | None,
        out_option(
            ".onnx; a folder, for an RLlib module; replays as .parquet [default: policy.onnx]"
        ),
    ] = None,
    level: Annotated[int | None, Option(min=0, help="Whose expert. [default: the first]")] = None,
    skill: Annotated[int, Option(min=0, help="Of a policy that has several.")] = 0,
    minari: Annotated[
        str | None,
        Option(
            metavar="NAME-vN",
            help="Writes replays as this Minari dataset, under --out or Minari's own folder.",
        ),
    ] = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Write a policy for ONNX or RLlib, or replays for RLlib or Minari."""
    from levelfleet.exporting.formats import export

    out = _or_default(out, "policy.onnx") if minari is None else out
    subject, running = _subject(source, place, trust_code)
    if level is None and subject.is_expert and len(subject.env.levels) > 1:
        say(f"exporting the expert of level {subject.env.levels[0]}; --level picks another")
    with running:
        _announce(export(subject, out, level, skill, minari), as_json)


def play(
    place: Place,
    source: Annotated[
        str,
        Argument(
            metavar="ENV|ID",
            help="An env such as procgen/maze; or a job or a policy file, to watch it.",
            autocompletion=complete_job_id,
        ),
    ] = "procgen/coinrun",
    levels: Levels = None,
    record: Annotated[
        str | None, Option(metavar="FILE", help="Adds each episode to this .safetensors file.")
    ] = None,
    by_turns: Annotated[bool, Option("--step", help="The game waits for each key.")] = False,
    greedy: Greedy = None,
    seed: Seed = 0,
    changes: EnvChanges = None,
    trust_code: TrustCode = False,
) -> None:
    """Open a window to play a level, watch a policy, or take over from it."""
    from levelfleet.cli.play.window import open_display, run_window

    open_display()  # before the slow imports

    from levelfleet.cli.play.replay_file import ReplayFile
    from levelfleet.cli.play.session import Session
    from levelfleet.core.episodes import PlaySettings
    from levelfleet.exporting.subjects import Subject
    from levelfleet.policies.playing import env_for, policy_in
    from levelfleet.spec.envs import resolve_env

    if _is_file(source) or os.path.isdir(source) or _names_a_job(source, place):  # noqa: PTH112
        subject, running = _subject(source, place, trust_code)
    else:
        subject = Subject(source, resolve_env(source))
        running = subject.running(is_trusted=True)
    if subject.replays:
        raise BadInput(f"{subject.name} holds replays, which `levelfleet video` shows")
    with running:
        subject = subject.varied(changes or ())
        if subject.env.has_several_games:
            say(f"playing {subject.env.id}; --set env.id=ID picks another game")
            subject = replace(subject, env=subject.env.per_game[0])
        settings = PlaySettings(seed, subject.is_expert if greedy is None else greedy)
        chosen = subject.env.levels if levels is None else subject.levels(levels)
        if policy := subject.policy(chosen[0]):
            subject = replace(subject, env=env_for(policy_in(policy), subject.env))
        recording = ReplayFile(record, subject.env) if record else None
        run_window(Session(subject, chosen, settings, by_turns, recording, say))
    if recording:
        tell(recording.path)


def _or_default(out: str | None, name: str) -> str:
    return str(unused_path(Path(name))) if out is None else out


def _methods_and_jobs(argument: str, place: Place) -> list[tuple[str | None, "JobHandle"]]:
    """Names of methods and of jobs may hold = too, as a matrix's do, so each one is tried."""
    refusals = []
    starts = [match.end() for match in re.finditer("=", argument)]
    for start in (0, *starts):
        method, listed = argument[: max(start - 1, 0)] or None, argument[start:]
        for names in dict.fromkeys([(listed,), tuple(listed.split(","))]):
            try:
                return [(method, levelfleet.open_job(name, *place)) for name in names]
            except UnknownJob as error:
                refusals.append(error)
    raise refusals[-1]


def _names_a_job(source: str, place: Place) -> bool:
    if is_id(source) or "/" in source:  # an env's id needs no home
        return is_id(source)
    with suppress(UnknownJob):
        return bool(levelfleet.open_job(source, *place))
    return False


def _is_file(source: str) -> bool:
    return source.lower().endswith(".safetensors")


def _subject(
    source: str, place: Place, trust_code: bool
) -> tuple["Subject", AbstractContextManager[None]]:
    """With the context in which its code runs."""
    from levelfleet.exporting.subjects import subject_in
    from levelfleet.jobs.files import subject_of

    if _is_file(source):
        subject = subject_in(user_path(source))
    else:
        subject = subject_of(job := levelfleet.open_job(source, *place))
        trust_code |= job.is_trusted
    return subject, subject.running(trust_code)


def _announce(path: Path, as_json: bool) -> None:
    print_result({"path": str(path)}, path, as_json)
