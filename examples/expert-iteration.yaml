# One policy learns from a search of 200 heists, and then plays 1,000 that it has never seen.
name: expert-iteration
env: procgen/heist
algorithm: expert_iteration
steps: 100k
evaluation:
  sample: 1000
  suites:
    unseen: {levels: all}
