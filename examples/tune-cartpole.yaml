# Finds a learning rate for CartPole among five orders of magnitude. See docs/tuning.md.
name: tune-cartpole
kind: tune
env: gym/CartPole-v1
steps: 30k
search:
  algorithm.learning_rate: {low: 1e-5, high: 1, log: true}
trials: 11
validation: {sample: 10}
