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
threat: {norm: linf, eps: 8/255, draws: 1}
attacks:
  - {name: dhta, steps: 200}
defenses:
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100}
  # Equation 11 guides too faintly for a distance or a filter to matter, so those are varied under equation 31.
  - &constant {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, schedule: constant, label: constant}
  - {<<: *constant, scale: {grid: [0, 2.34, 10]}}
  - {<<: *constant, distance: {grid: [vgg, ssim, lpips, cosine]}}
  - {<<: *constant, ssim_weight: {grid: [0.2, 0.4, 0.6, 0.8]}}
  - {<<: *constant, sigma: {grid: [0, 0.3]}}
  - {<<: *constant, kernel: 5, sigma: {grid: [0.8, 1.0]}}
  - {<<: *constant, kernel: 7, sigma: 1.5, label: constant-7}
  - {<<: *constant, reference: noised, label: noised}
  - {<<: *constant, depth: 180, label: depth-180}
  - {<<: *constant, schedule: gdmp, label: gdmp-schedule}
  - {name: retpur, prior: google/ddpm-cifar10-32, scale: 150, schedule: {grid: [variance, constant]}, label: literal}
