"""`levelfleet benchmark`: how fast this machine trains."""

import signal
from collections import Counter
from dataclasses import asdict
from typing import Annotated

from typer import Option

from levelfleet.cli.options import AsJson, Cpus, Gpus, Overrides
from levelfleet.cli.output import print_json, print_table, say
from levelfleet.cli.stdout import tell
from levelfleet.core.errors import require


def benchmark(
    overrides: Overrides = None,
    seconds: Annotated[
        int, Option(min=1, max=86_400, help="How long the job is timed, after its first update.")
    ] = 30,
    cpus: Cpus = None,
    gpus: Gpus = None,
    as_json: AsJson = False,
) -> None:
    """Run PPO on starpilot for about a minute, and print its speed and its bottleneck."""
    require("ray")
    from levelfleet.client.benchmark import run_benchmark

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its home is removed
    found = run_benchmark(overrides or (), cpus, gpus, seconds, say)
    if as_json:
        print_json(asdict(found))
        return
    workers = Counter((worker.role, worker.device or "a GPU") for worker in found.workers)
    devices = (f"{n} {role}{'s' * (n > 1)} on {device}" for (role, device), n in workers.items())
    timed = f"over {found.updates} update{'s' * (found.updates > 1)} in {found.seconds:.0f} s"
    limit = f"{found.simulator_steps_per_second:,.0f} steps/s bare on all {found.cpus} cores"
    print_table(
        [
            ("job", f"{found.algorithm} on {found.env}, with the {found.network} network"),
            ("machine", ", ".join([f"{found.cpus} cores", *(found.gpus or ["no GPU"])])),
            ("devices", ", ".join(devices) or None),
            ("speed", f"{found.steps_per_second:,.0f} steps/s, {timed}"),
            ("simulator", f"{limit}; the job reaches {found.simulator_share:.1%} of that"),
            ("25M steps", _duration(found.seconds_for_25m_steps)),
            ("bottleneck", f"{found.bottleneck}; to go faster, {found.advice}"),
        ]
    )
    for note in found.notes:
        tell(f"note: {note}")


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
