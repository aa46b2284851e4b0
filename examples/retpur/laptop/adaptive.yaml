# Attackers who know the purifier, which the paper does not try.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-adaptive-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 32
victims:
  - dpsh
threat: {norm: linf, eps: 8/255}
attacks:
  - none
  - {name: dhta, steps: 200}
  - {name: bpda-eot, steps: 10, draws: 1, calls: 1}
  - {name: pgd-eot, steps: 10, draws: 1, calls: 1}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
