# Table 14 and its neighbours: the distance, its weights, the filter, and each reading of the paper.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-ablations-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 96
victims:
  - dpsh
threat: {norm: linf, eps: 8/255}
attacks:
  - {name: dhta, steps: 200}
defenses:
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, scale: {grid: [0, 0.5, 2.34, 10]}}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, distance: {grid: [vgg, ssim, lpips, cosine]}}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, ssim_weight: {grid: [0.2, 0.4, 0.6, 0.8]}}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, sigma: {grid: [0, 0.3]}}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, kernel: 5, sigma: {grid: [0.8, 1.0]}}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, kernel: 7, sigma: 1.5, label: retpur-7}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, schedule: {grid: [variance, gdmp]}}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, reference: noised, label: noised}
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 180, label: depth-180}
