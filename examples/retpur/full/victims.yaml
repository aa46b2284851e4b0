# Table 17's HashNet, and adversarial training beside purification.
# At full scale, which needs GPUs. docs/retpur-paper.md says how to give it data.
name: retpur-victims-full
family: retrieval
data:
  train: ../data/coco/train.txt
  database: ../data/coco/database.txt
  test: ../data/coco/test.txt
victims:
  - &base
    name: dph
    backbone: torchvision/vgg11
    normalise: false
    optimiser: sgd
    rate: 0.05
    backbone_rate: 1
    batch: 32
    epochs: 100
  - name: hashnet
    backbone: torchvision/vgg11
    normalise: false
    optimiser: sgd
    rate: 0.05
    backbone_rate: 1
    batch: 32
    epochs: 100
  - name: saat
    base: *base
    optimiser: sgd
    rate: 0.05
    epochs: 20
  - name: atrdh
    base: *base
    optimiser: adam
    rate: 0.0001
    epochs: 100
threat: {norm: linf, eps: 8/255, target: any}
shard: 64
attacks:
  - none
  - dhta
  - pros-gan
defenses:
  - none
  - {name: retpur, prior: ../data/imagenet-prior, steps: null}
