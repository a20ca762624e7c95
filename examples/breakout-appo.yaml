# Asynchronous PPO on Atari, with sticky actions and the full action set.
name: breakout-appo
env:
  id: atari/breakout
  protocol: machado
algorithm:
  name: appo
  learning_rate: {start: 2.5e-4, end: 0}
steps: 10M
