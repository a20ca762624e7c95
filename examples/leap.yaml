# LEAP learns four small fields of lava from random play. It then plays those, and new fields at
# four densities: with its subgoals, without them, and beside random actions.
name: leap
jobs:
  train:
    env:
      id: gym/MiniGrid-LavaMap-v0
      options: {size: 6, density: 0.2, num_levels: 4, start: anywhere}
      levels: 0-9999  # seeds: each picks one of the four fields, and a start on it
    algorithm: leap
    steps: 60k
    evaluation:
      suites:
        train: {levels: train}
        lava-25: {levels: all, options: {num_levels: 0, start: edge, density: [0.2, 0.3]}}
        lava-35: {levels: all, options: {num_levels: 0, start: edge, density: [0.3, 0.4]}}
        lava-45: {levels: all, options: {num_levels: 0, start: edge, density: [0.4, 0.5]}}
        lava-55: {levels: all, options: {num_levels: 0, start: edge, density: [0.5, 0.6]}}
  no-subgoals: &baseline
    kind: evaluate
    policy: $train
    acting_options: {subgoals: 0}
    env: {id: gym/MiniGrid-LavaMap-v0, options: {size: 6}, levels: all}
    matrix: {env.options.density: [[0.2, 0.3], [0.3, 0.4], [0.4, 0.5], [0.5, 0.6]]}
  random:
    <<: *baseline
    policy: random
    acting_options: {}
