# A training set that grows from 10 to 500 levels under level replay, and then turns hard.
name: curriculum
env: {id: procgen/coinrun, levels: 0-9}
network: nature
steps: 8M
sampler: plr
phases:
  - {at: 1M, env: {levels: 0-99}}
  - {at: 3M, env: {levels: 0-499}}
  - {at: 6M, env: {mode: hard}}
evaluation:
  every: 1M
  suites:
    train: {levels: train}
    test: {levels: all}
    hard: {levels: all, mode: hard}
    plain: {levels: all, use_backgrounds: false}
