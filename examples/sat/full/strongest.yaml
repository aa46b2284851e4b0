# Square and white-box PGD, plain and adaptive, against every defense, at full scale. It needs GPUs.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-strongest-full
family: blackbox
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 1000
victims:
  - {name: resnet50, epochs: 100, batch: 128, rate: 0.002}
threat: {norm: linf, eps: 0.05, budget: 10000}
attacks:
  - square
  - {name: square, label: square-adaptive, adaptive: true}
  - {name: pgd, label: pgd-adaptive, adaptive: true}
defenses:
  - none
  - {name: adv-train, eps: 0.05}
  - transform
  - ensemble
  - rse
  - sat
  - rnd
  - aaa
  - score-blind
