# Attackers who know the purifier, which the paper does not try.
# At full scale, which needs GPUs. docs/retpur-paper.md says how to give it data.
name: retpur-adaptive-full
family: retrieval
data:
  train: ../data/coco/train.txt
  database: ../data/coco/database.txt
  test: ../data/coco/test.txt
  limit: 512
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
  - dhta
  - bpda-eot
  - {name: pgd-eot, steps: 20}
defenses:
  - none
  - {name: retpur, prior: ../data/imagenet-prior, steps: null}
