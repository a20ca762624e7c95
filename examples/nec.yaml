# Neural Episodic Control on Ms. Pac-Man, scored every 50k steps.
name: nec-ms-pacman
env: atari/ms_pacman
algorithm: nec
steps: 200k
evaluation: {every: 50k, episodes: 10}
