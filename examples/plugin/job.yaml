# pip install examples/plugin && levelfleet run examples/plugin/job.yaml
name: plugin
env: {id: gym/Homing-v0, options: {size: 5}, info: distance}
algorithm: {name: awr, temperature: 0.5}
network: gated
steps: 12k
