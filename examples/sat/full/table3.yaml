# Table 3: transfer from a substitute, at full scale. It needs GPUs.
# docs/sat-paper.md says how to give it data, and what to set for MNIST and ImageNet.
name: sat-table3-full
family: blackbox
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 1000
victims:
  - {name: resnet50, epochs: 100, batch: 128, rate: 0.002}
threat: {norm: linf, eps: 0.05, budget: 10000}
attacks:
  - &copy
    name: substitute
    label: substitute-fgsm
    method: fgsm
    architecture: {name: vgg19, epochs: 10}
    images: 1000
    rounds: 5
  - {<<: *copy, label: substitute-mi-fgsm, method: mi-fgsm}
  - {<<: *copy, label: substitute-cw, method: cw}
defenses:
  - none
  - {name: adv-train, eps: 0.05}
  - transform
  - ensemble
  - rse
  - sat
