# The nine attacks against SAT, and with scores that tell them nothing, at full scale. It needs GPUs.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-control-full
family: blackbox
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 1000
victims:
  - {name: resnet50, epochs: 100, batch: 128, rate: 0.002}
threat: {norm: linf, eps: 0.05, budget: 10000}
attacks:
  - zoo
  - autozoom
  - hopskipjump
  - &copy
    name: substitute
    label: substitute-fgsm
    method: fgsm
    architecture: {name: vgg19, epochs: 10}
    images: 1000
    rounds: 5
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
