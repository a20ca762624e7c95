# Does cloning experts beat a short run of PPO, and does it carry over to unseen levels?
# docs/tutorials/first-study.md explains each job.
name: first-study
jobs:
  experts:
    kind: experts
    env: &maze {id: procgen/maze, levels: 0-3}
  replays: {kind: replays, policy: $experts}
  ppo: &training
    matrix: {seed: [0, 1]}
    env: *maze
    network: {name: mlp, pool: 4, center: true}
    algorithm: {name: ppo, envs: 16, rollout: 64}
    steps: 4k
    evaluation: {sample: 10}
  clone:
    <<: *training
    algorithm: {name: bc, replays: $replays}
    steps: 40k
  comparison: {kind: compare, evaluations: [$ppo, $clone]}
