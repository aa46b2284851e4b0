# Table 4: three attacks on two models of images.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-table4-laptop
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
  - {name: p2p, steps: 100}
  - {name: dhta, steps: 200}
  - {name: pros-gan, width: 8, blocks: 2, epochs: 5, rate: 0.002, prototype_updates: 300, images: 3000}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
