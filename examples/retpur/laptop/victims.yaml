# Table 17's HashNet, and adversarial training beside purification.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-victims-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 96
victims:
  - dpsh
  - {name: hashnet, epochs: 2}
  - {name: saat, epochs: 1, steps: 3, batch: 64}
  - {name: atrdh, epochs: 1, steps: 3, batch: 64}
threat: {norm: linf, eps: 8/255}
attacks:
  - none
  - {name: dhta, steps: 200}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
