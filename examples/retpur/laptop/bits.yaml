# Table 15: code lengths.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-bits-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 96
victims:
  - {name: dpsh, bits: {grid: [16, 32, 64, 128]}}
threat: {norm: linf, eps: 8/255}
attacks:
  - none
  - {name: dhta, steps: 200}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
