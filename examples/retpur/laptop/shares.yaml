# Table 16: clean and attacked queries mixed.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-shares-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 96
victims:
  - dpsh
threat: {norm: linf, eps: 8/255, share: {grid: [0, 0.3, 0.5, 0.7, 1]}}
attacks:
  - {name: dhta, steps: 200}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
