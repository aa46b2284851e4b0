# Table 19, for the cross-modal models.
# At full scale, which needs GPUs. docs/retpur-paper.md says how to give it data.
name: retpur-transfer-cross-modal-full
family: retrieval
data:
  train: ../data/coco/train.parquet
  database: ../data/coco/database.parquet
  test: ../data/coco/test.parquet
victims:
  - {name: dadh, backbone: torchvision/alexnet}
  - {name: dgcpn, backbone: torchvision/alexnet}
threat: {norm: linf, eps: 8/255, target: item}
metric: {convention: first-k, k: 50}
shard: 64
attacks:
  - none
  - {name: ta-dch, source: {grid: [dadh, dgcpn]}}
defenses:
  - none
  - {name: retpur, prior: ../data/imagenet-prior, steps: null}
