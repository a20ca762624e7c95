# Two ways to bring experts into PPO: as its starting point, and as a loss that fades.
name: clone-then-ppo
matrix:
  env.id: [procgen/heist]
jobs:
  experts: {kind: experts}
  replays: {kind: replays, policy: $experts}
  clone:
    algorithm: {name: bc, replays: $replays}
  fine-tuned:
    init_from: $clone
    steps: 2M
    evaluation: {}
  guided:
    algorithm: {name: ppo, bc: {replays: $replays, weight: {start: 1, end: 0, over: 0.5}}}
    steps: 2M
    evaluation: {}
  comparison:
    kind: compare
    evaluations: [$fine-tuned, $guided]
