"""The task that films an evaluation. No job fails for want of a video."""

import io
from collections.abc import Callable

from levelfleet.core.errors import LevelfleetError
from levelfleet.core.records import Ending, Records, TaskFiles
from levelfleet.exporting import MAX_VIDEO_STEPS
from levelfleet.exporting.video import film, play_clip
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.spec.envs import stored_env
from levelfleet.spec.stages import Order


def film_episode(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    plan, file = PlayPlan.loads(order.plan), io.BytesIO()
    try:
        env, policy = stored_env(plan.env), records.read_file(plan.policy)
        clip = play_clip(policy, env, plan.starts[0], plan.settings, MAX_VIDEO_STEPS, check_stop)
        film(env, [clip], file, ".mp4", check_stop=check_stop)
        records.save(0, TaskFiles(output=file.getvalue()))
    except (LevelfleetError, ValueError, OSError) as error:
        records.log("warning", f"evaluation.video: {error}")
        return Ending("finished", reason="evaluation.video: it could not be filmed")
    return Ending("finished")
