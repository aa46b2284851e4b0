# The nine attacks against SAT, and with scores that tell them nothing, at a size for a laptop.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-control-laptop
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
  - none
  - sat
  - score-blind
  - {name: score-blind, random: false, label: score-blind-constant}
