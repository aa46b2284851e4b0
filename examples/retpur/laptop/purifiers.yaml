# Table 18, and the diffusion baselines.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-purifiers-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 96
victims:
  - dpsh
threat: {norm: linf, eps: 8/255}
attacks:
  - none
  - {name: dhta, steps: 200}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
  - {name: diffpure, prior: google/ddpm-cifar10-32}
  - {name: gdmp, prior: google/ddpm-cifar10-32, depth: 100}
  - name: impure
    guided: {grid: [false, true]}
    width: 96
    layers: 2
    epochs: 4
    images: 2000
    steps: 2
    rate: 0.002
    perceptual_weight: 0
  - {name: patchgan, guided: {grid: [false, true]}, width: 8, epochs: 3, images: 2000, steps: 2, rate: 0.002}
