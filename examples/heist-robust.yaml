# Experts that go on to practise until they recover from random actions.
name: heist-robust
kind: experts
env:
  id: procgen/heist
  levels: 0-4
algorithm:
  name: search
  robustify: true
  noise: 0.05
time_limit: 2m
