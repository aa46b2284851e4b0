# Table 14 and its neighbours: the distance, its weights, the filter, and each reading of the paper.
# At full scale, which needs GPUs. docs/retpur-paper.md says how to give it data.
name: retpur-ablations-full
family: retrieval
data:
  train: ../data/coco/train.txt
  database: ../data/coco/database.txt
  test: ../data/coco/test.txt
victims:
  - name: dpsh
    backbone: torchvision/vgg11
    normalise: false
    optimiser: sgd
    rate: 0.05
    backbone_rate: 1
    batch: 32
    epochs: 100
    balance: false
    sharpness: 16
threat: {norm: linf, eps: 8/255, target: any}
shard: 64
attacks:
  - pros-gan
defenses:
  - {name: retpur, prior: ../data/imagenet-prior, steps: null}
  - {name: retpur, prior: ../data/imagenet-prior, steps: null, scale: {grid: [0, 15, 1000]}}
  - {name: retpur, prior: ../data/imagenet-prior, steps: null, distance: {grid: [vgg, ssim, lpips, cosine]}}
  - {name: retpur, prior: ../data/imagenet-prior, steps: null, ssim_weight: {grid: [0.2, 0.4, 0.6, 0.8]}}
  - {name: retpur, prior: ../data/imagenet-prior, steps: null, sigma: {grid: [0, 0.3]}}
  - {name: retpur, prior: ../data/imagenet-prior, steps: null, kernel: 5, sigma: {grid: [0.8, 1.0]}}
  - {name: retpur, prior: ../data/imagenet-prior, steps: null, kernel: 7, sigma: 1.5, label: retpur-7}
  - {name: retpur, prior: ../data/imagenet-prior, steps: null, schedule: {grid: [constant, gdmp]}}
  - {name: retpur, prior: ../data/imagenet-prior, steps: null, reference: noised, label: noised}
  - {name: retpur, prior: ../data/imagenet-prior, depth: 180, steps: 45, label: depth-180}
