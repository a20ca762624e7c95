# One policy for each of four maze levels. A level stops once its greedy policy completes it.
name: maze-experts
kind: experts
env:
  id: procgen/maze
  levels: 0-3
