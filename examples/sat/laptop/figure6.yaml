# Figure 6: SAT's interval, by its midpoint and by its width, at a size for a laptop.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-figure6-laptop
family: blackbox
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 64
victims:
  - {name: small-cnn, width: 16, epochs: 6, threads: 1}
threat: {norm: linf, eps: 0.05, budget: 1000}
attacks:
  - zoo
  - autozoom
  - hopskipjump
  - &copy
    name: substitute
    label: substitute-fgsm
    method: fgsm
    architecture: {name: small-cnn, width: 16, epochs: 3, threads: 1}
    images: 300
    rounds: 3
  - {<<: *copy, label: substitute-mi-fgsm, method: mi-fgsm}
  - {<<: *copy, label: substitute-cw, method: cw}
  - {name: one-pixel, threat: {norm: l0, eps: 4}}
  - {name: nes, label: nes-partial, partial: true}
  - poba-ga
defenses:
  - {name: sat, low: 0, high: 0.2, label: 'sat[0, 0.2]'}
  - {name: sat, low: 0.4, high: 0.6, label: 'sat[0.4, 0.6]'}
  - {name: sat, low: 0.8, high: 1, label: 'sat[0.8, 1]'}
  - {name: sat, low: 0.25, high: 0.75, label: 'sat[0.25, 0.75]'}
  - {name: sat, low: 0, high: 1, label: 'sat[0, 1]'}
