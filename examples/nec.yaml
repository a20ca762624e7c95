# Neural Episodic Control on Q*bert, scored every 50k steps.
name: nec
env: atari/qbert
algorithm: nec
steps: 200k
evaluation: {every: 50k, episodes: 10}
