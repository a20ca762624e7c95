# Do experts for single levels help an agent on levels that it has never seen?
# Four methods, two games and three seeds, at a budget that two cores can afford.
name: study
matrix:
  env.id: [procgen/maze, procgen/heist]
jobs:
  experts:
    kind: experts
    env: {levels: 0-49}
    algorithm: {refine_steps: 10k}
    time_limit: 20
  replays: {kind: replays, policy: $experts}

  ppo: &training
    matrix: {seed: [0, 1, 2]}
    env: {levels: 0-49}
    network: nature
    algorithm: {name: ppo, rollout: 32, minibatches: 4}
    steps: 48k
  plr:
    <<: *training
    sampler: plr
  pse:
    <<: *training
    algorithm: {name: ppo_pse, rollout: 32, minibatches: 4, pse: {replays: $replays}}
  bc:
    <<: *training
    algorithm: {name: bc, replays: $replays}

  test:
    kind: evaluate
    matrix: {policy: [$ppo, $plr, $pse, $bc]}
    env: {levels: all}
    sample: 100
  comparison:
    kind: compare
    evaluations: $test
