# Square and white-box PGD, plain and adaptive, against every defense, at a size for a laptop.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-strongest-laptop
family: blackbox
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 64
victims:
  - {name: small-cnn, width: 16, epochs: 6, threads: 1}
threat: {norm: linf, eps: 0.05, budget: 1000}
attacks:
  - square
  - {name: square, label: square-adaptive, adaptive: true}
  - {name: pgd, label: pgd-adaptive, adaptive: true}
defenses:
  - none
  - {name: adv-train, eps: 0.05, steps: 5}
  - transform
  - name: ensemble
    members:
      - {name: alexnet, width: 8, epochs: 6, threads: 1}
      - {name: vgg19, width: 6, epochs: 4, threads: 1}
  - {name: rse, passes: 2}
  - sat
  - rnd
  - aaa
  - score-blind
