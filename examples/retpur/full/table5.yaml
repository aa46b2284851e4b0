# Tables 5 to 9 and 17: TA-DCH on the cross-modal models, and purified clean queries.
# At full scale, which needs GPUs. docs/retpur-paper.md says how to give it data.
name: retpur-table5-full
family: retrieval
data:
  train: ../data/coco/train.parquet
  database: ../data/coco/database.parquet
  test: ../data/coco/test.parquet
victims:
  - {name: dadh, backbone: torchvision/alexnet}
  - {name: dgcpn, backbone: torchvision/alexnet}
  - {name: cpah, backbone: torchvision/alexnet}
  - {name: djsrh, backbone: torchvision/alexnet}
threat: {norm: linf, eps: 8/255, target: item}
metric: {convention: first-k, k: 50}
shard: 64
attacks:
  - none
  - ta-dch
defenses:
  - none
  - {name: retpur, prior: ../data/imagenet-prior, steps: null}
