# Table 16: clean and attacked queries mixed.
# At full scale, which needs GPUs. docs/retpur-paper.md says how to give it data.
name: retpur-shares-full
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
threat: {norm: linf, eps: 8/255, target: any, share: {grid: [0, 0.3, 0.5, 0.7, 1]}}
shard: 64
attacks:
  - pros-gan
defenses:
  - none
  - {name: retpur, prior: ../data/imagenet-prior, steps: null}
