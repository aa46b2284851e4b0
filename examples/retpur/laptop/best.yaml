# RetPur with votes, aimed at the paper's "within 2 points of clean", which it misses.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-best-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 96
victims:
  - dpsh
threat: {norm: linf, eps: 8/255, draws: 1}
attacks:
  - none
  - {name: dhta, steps: 200}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, steps: 1, votes: 4}
