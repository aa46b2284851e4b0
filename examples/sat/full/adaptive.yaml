# The nine attacks of Tables 2-4 by an attacker who knows of SAT, at full scale. It needs GPUs.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-adaptive-full
family: blackbox
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 1000
victims:
  - {name: resnet50, epochs: 100, batch: 128, rate: 0.002}
threat: {norm: linf, eps: 0.05, budget: 10000}
attacks:
  - {name: zoo, adaptive: true}
  - {name: autozoom, adaptive: true}
  - {name: hopskipjump, adaptive: true}
  - &copy
    name: substitute
    label: substitute-fgsm
    method: fgsm
    architecture: {name: vgg19, epochs: 10}
    images: 1000
    rounds: 5
    adaptive: true
  - {<<: *copy, label: substitute-mi-fgsm, method: mi-fgsm}
  - {<<: *copy, label: substitute-cw, method: cw}
  - {name: one-pixel, threat: {norm: l0, eps: 4}, adaptive: true}
  - {name: nes, label: nes-partial, partial: true, adaptive: true}
  - {name: poba-ga, adaptive: true}
defenses: [sat]
