# Table 4: attacks that optimise probabilities, at full scale. It needs GPUs.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-table4-full
family: blackbox
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 1000
victims:
  - {name: resnet50, epochs: 100, batch: 128, rate: 0.002}
threat: {norm: linf, eps: 0.05, budget: 10000}
attacks:
  - {name: one-pixel, threat: {norm: l0, eps: 4}}
  - {name: nes, label: nes-partial, partial: true}
  - poba-ga
defenses:
  - none
  - {name: adv-train, eps: 0.05}
  - transform
  - ensemble
  - rse
  - sat
