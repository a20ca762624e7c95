"""The task that steers a search: it judges the trials that wait, and proposes new ones.

It runs on a worker, as only there may a trial's values be tried on users' code.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from levelfleet.core.errors import SpecError
from levelfleet.core.formats.trials import Trial, best_of
from levelfleet.core.records import Ending, Records, TaskFiles
from levelfleet.jobs.train.tuned import Fields, as_written, resolve_with, with_values
from levelfleet.jobs.tune.progress import Search
from levelfleet.jobs.tune.spec import TuneSpec
from levelfleet.jobs.tune.study import Study
from levelfleet.spec.base import MAX_NAME_LENGTH
from levelfleet.spec.job import stored_spec
from levelfleet.spec.stages import Order
from levelfleet.spec.training import TrainingSpec


def steer(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    spec, search = stored_spec(json.loads(order.plan)["spec"]), Search.loads(order.plan)
    assert isinstance(spec, TuneSpec)
    search, written, specs = search.judged(spec), as_written(spec), {}
    study = Study(spec, search.trials)
    while search.has_room(spec):
        check_stop()
        if (values := study.propose()) is None:
            search.is_exhausted = True
            break
        trial = Trial(len(search.trials) + 1, values, "running")
        try:
            specs[trial.number] = _spec_of(trial, spec, written).to_dict()
        except SpecError as error:
            trial = replace(trial, state="refused", error=str(error))
        search.trials.append(trial)
    best = best_of(search.trials)
    output = search.dumps(specs=specs, best=best and _best_spec(spec, written, best))
    records.save(0, TaskFiles(output=output.encode()))
    return Ending("finished")


def _spec_of(trial: Trial, search: TuneSpec, written: Fields) -> TrainingSpec:
    label = f"trial {trial.number}"
    name = f"{search.name[: MAX_NAME_LENGTH - len(label) - 1]} {label}"
    labels = {"name": name, "method": label, "tags": None}  # the search's own count for it
    spec = resolve_with(search.trial_fields(written) | labels, trial.values)
    for env in spec.envs if spec.algorithm.learns_from_its_envs else ():
        search.check_apart(dict.fromkeys(env.ids, env.levels), "trained on")
    return spec.model_copy(update={"stop_at": search.next_stop(spec, 0)})


def _best_spec(search: TuneSpec, written: Fields, best: Trial) -> dict[str, Any]:
    its_own = {"name"} | ({"method", "seed"} - json.loads(search.written).keys())
    fields = with_values(written, best.values)
    return {name: value for name, value in fields.items() if name not in its_own}
