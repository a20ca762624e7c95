# PPO with the published Procgen settings, on the smaller Nature network.
name: starpilot-ppo
env:
  id: procgen/starpilot
  mode: easy
  levels: 0-199
algorithm: ppo
network: nature
steps: 2M
