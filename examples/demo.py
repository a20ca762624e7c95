"""Solves levels of three games by search, and then trains PPO briefly, on one local cluster."""

from pathlib import Path

from levelfleet import Client

HERE = Path(__file__).parent

with Client.local() as client:
    print(f"Ray dashboard: {client.dashboard_link} (token: levelfleet token)\n", flush=True)
    jobs = [
        client.submit(HERE / "maze-experts.yaml"),
        client.submit({"kind": "experts", "env": {"id": "procgen/coinrun", "levels": "0-1"}}),
        client.submit({"kind": "experts", "env": {"id": "procgen/starpilot", "levels": "0-1"}}),
    ]
    for result in (job.wait() for job in jobs):
        for expert in result.experts:
            print(
                f"{result.env} level {expert.level}: {'solved' if expert.solved else 'unsolved'}, "
                f"return {expert.greedy_return:g}, {expert.cpu_seconds:.1f} CPU s, {expert.policy}",
                flush=True,
            )

    print("\nPPO on starpilot, through actors, gRPC, a learner and Redis:", flush=True)
    job = client.submit(HERE / "starpilot-ppo.yaml", {"steps": 24_576, "algorithm.rollout": 64})
    for status in job.watch():
        if status.steps_per_second and status.mean_return is not None:
            print(
                f"{status.steps:,} steps, {status.steps_per_second:,.0f} steps/s, "
                f"mean return {status.mean_return:.2f}",
                flush=True,
            )
    print(job.wait().policy)
