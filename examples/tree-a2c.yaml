# Balances the pole with boosted regression trees, and no network.
name: tree-a2c
env: gym/CartPole-v1
algorithm: tree_a2c
steps: 59k
evaluation: {episodes: 100}
