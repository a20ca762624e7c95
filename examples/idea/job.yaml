code: idea.py
env: {id: procgen/coinrun, wrappers: ["idea:Shaping"]}
network: {name: "idea:Net", channels: 64}
algorithm: {name: ppo, losses: {"idea:smoothness": {weight: 0.1}}}
steps: 50k
