# Table 19: examples made on one model and shown to another.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-transfer-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 96
victims:
  - dpsh
  - {name: dph, epochs: 2}
threat: {norm: linf, eps: 8/255}
attacks:
  - none
  - {name: dhta, steps: 200, source: {grid: [dpsh, dph]}}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
