# The published protocol for generalisation on Procgen (Cobbe et al., 2020): 16 games, easy mode,
# 200 training levels, the IMPALA network, 25M steps, three seeds. That is 1.2 billion steps, so it
# wants GPUs. NOT RUN at this size: only a shrunken copy has been.
#
# Returns to compare against, from openai/train-procgen's logs (mean of 3 runs, steps 24M to 25M):
#
#   game        train   test
#   bigfish     12.10   4.79
#   bossfight    8.29   7.62
#   caveflyer    7.23   5.28
#   chaser       6.62   5.87
#   climber      8.63   5.85
#   coinrun      9.55   8.67
#   dodgeball    5.05   1.90
#   fruitbot    29.68  26.51
#   heist        7.93   2.75
#   jumper       8.60   5.73
#   leaper       6.19   5.83
#   maze         9.34   5.54
#   miner       12.81   9.39
#   ninja        7.67   5.79
#   plunder      5.27   4.63
#   starpilot   30.03  23.80
name: published-protocol
matrix:
  env.id:
    - procgen/bigfish
    - procgen/bossfight
    - procgen/caveflyer
    - procgen/chaser
    - procgen/climber
    - procgen/coinrun
    - procgen/dodgeball
    - procgen/fruitbot
    - procgen/heist
    - procgen/jumper
    - procgen/leaper
    - procgen/maze
    - procgen/miner
    - procgen/ninja
    - procgen/plunder
    - procgen/starpilot
jobs:
  ppo:
    matrix: {seed: [0, 1, 2]}
    env: {mode: easy, levels: 0-199}
    network: impala
    steps: 25M
    evaluation:
      every: 2.5M
      sample: 1000
      suites:
        train: {levels: train}
        test: {levels: all}
  comparison:
    kind: compare
    evaluations: $ppo
