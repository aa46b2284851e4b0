# Table 18, and the diffusion baselines.
# At full scale, which needs GPUs. docs/retpur-paper.md says how to give it data.
name: retpur-purifiers-full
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
  - none
  - pros-gan
defenses:
  - none
  - {name: retpur, prior: ../data/imagenet-prior, steps: null}
  - {name: diffpure, prior: ../data/imagenet-prior, depth: 150, steps: null}
  - {name: gdmp, prior: ../data/imagenet-prior, steps: 45}
  - {name: impure, guided: {grid: [false, true]}}
  - {name: patchgan, guided: {grid: [false, true]}}
