# Trains at one density of lava, and is tested on unseen levels at that one and at four others.
name: lava-densities
env:
  id: gym/MiniGrid-LavaField-v0
  options: {density: 0.2}
  levels: 0-999
algorithm: {name: ppo, envs: 16}
steps: 300k
evaluation:
  suites:
    train: {levels: train}
    lava-20: {levels: all}
    lava-0: {levels: all, options: {density: 0}}
    lava-10: {levels: all, options: {density: 0.1}}
    lava-40: {levels: all, options: {density: 0.4}}
    lava-60: {levels: all, options: {density: 0.6}}
