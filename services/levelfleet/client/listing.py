"""Picks among a home's jobs, by what `levelfleet jobs` filters on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from levelfleet.spec.values import blame, choose
from levelfleet.transport.v1.jobs_pb2 import Job, ListRequest

_STATES = ("queued", "running", "succeeded", "failed", "cancelled")
Words = str | Iterable[str] | None


class JobFilter:
    """A job must have every tag, and one each of the states, the games and the methods."""

    def __init__(
        self, state: Words = None, tag: Words = None, game: Words = None, method: Words = None
    ) -> None:
        with blame("state"):
            self.states = {choose(word, _STATES) for word in _split(state)}
        self._tags, self._games = set(_split(tag)), {word.lower() for word in _split(game)}
        self._methods = set(_listed(method))  # these may hold commas

    def __bool__(self) -> bool:
        return bool(self.states or self._tags or self._games or self._methods)

    def apply(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """A pipeline's tags count for its jobs. It has a game or a method if they all do."""
        if not self:
            return jobs
        by_id, members = {job.id: job for job in jobs}, members_of(jobs)

        def tags_of(job: Job) -> set[str]:
            return {*job.tags, *(tags_of(by_id[job.pipeline]) if job.pipeline in by_id else ())}

        def fits(job: Job) -> bool:
            parts = [job] if job.method else members.get(job.id, [job])
            return (
                (not self.states or job.state in self.states)
                and self._tags <= tags_of(job)
                and (not self._games or _all_of([self._plays(j) for j in parts if j.games]))
                and (
                    not self._methods
                    or _all_of([j.method in self._methods for j in parts if j.method])
                )
            )

        return list(filter(fits, jobs))

    def _plays(self, job: Job) -> bool:
        """A game goes by its id, with or without the family."""
        ids = [each.lower() for each in (job.env, *job.games)]
        return any(each in self._games or each.partition("/")[2] in self._games for each in ids)


def every_job(call: Callable[[str, Any], Any]) -> list[Job]:
    return list(call("List", ListRequest()).jobs)


def members_of(jobs: Iterable[Job]) -> dict[str, list[Job]]:
    """By pipeline."""
    members = defaultdict(list)
    for job in jobs:
        if job.pipeline:
            members[job.pipeline].append(job)
    return dict(members)


def _all_of(verdicts: list[bool]) -> bool:
    return bool(verdicts) and all(verdicts)


def _listed(words: Words) -> list[str]:
    return [words] if isinstance(words, str) else list(map(str, words or ()))


def _split(words: Words) -> list[str]:
    return [part.strip() for word in _listed(words) for part in word.split(",")]
