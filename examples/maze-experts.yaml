# One policy for each of four maze levels, found by search and distilled into a small network.
name: maze-experts
kind: experts
env:
  id: procgen/maze
  levels: 0-3
