# Do experts for single levels help an agent on levels that it has never seen?
# Four methods, two games and three seeds. By 2M steps, OpenAI's PPO is far above random play on
# these games, so methods have room to differ. That is 48M steps in all, which wants a GPU.
name: study
matrix:
  env.id: [procgen/starpilot, procgen/fruitbot]
jobs:
  experts:
    kind: experts
    env: {levels: 0-199}
    algorithm: {refine_steps: 10k}
  replays: {kind: replays, policy: $experts}

  ppo: &training
    matrix: {seed: [0, 1, 2]}
    env: {levels: 0-199}
    algorithm: ppo
    steps: 2M
  plr:
    <<: *training
    sampler: plr
  pse:
    <<: *training
    algorithm: {name: ppo_pse, pse: {replays: $replays}}
  bc:
    <<: *training
    algorithm: {name: bc, replays: $replays}

  test:
    kind: evaluate
    matrix: {policy: [$ppo, $plr, $pse, $bc]}
    env: {levels: all}
    sample: 500
  comparison:
    kind: compare
    evaluations: $test
