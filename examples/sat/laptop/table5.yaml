# Table 5 and the distance between classes: what each defense costs, at a size for a laptop.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-table5-laptop
family: blackbox
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 2000
victims:
  - {name: small-cnn, width: 16, epochs: 6, threads: 1}
threat: {norm: linf, eps: 0.05, budget: 1000}
attacks:
  - none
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
