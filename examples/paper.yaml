# Does tuning PPO on one game help on two? docs/tutorials/from-sweep-to-table.md explains each job.
name: paper
jobs:
  search:
    kind: tune
    env: {id: procgen/maze, levels: 0-19, max_episode_steps: 50}
    <<: &small
      network: {name: mlp, pool: 4, hidden: 32}
      algorithm: {name: ppo, envs: 8, rollout: 64}
      steps: 1024
    search:
      algorithm.learning_rate: {low: 1e-4, high: 1e-2, log: true}
      algorithm.entropy: [0, 0.01, 0.05]
    trials: 3
    checks: 2
    validation: {sample: 8}
  baseline: &runs
    <<: *small
    matrix: {env.id: [procgen/maze, procgen/miner], seed: [1, 2]}
    env: {levels: 0-19, max_episode_steps: 50}
    evaluation: {sample: 8}
  tuned:
    <<: *runs
    tuned_by: $search
