# Table 2: clustering on the features of other networks, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table2-networks-laptop
family: stego
data:
  covers: ../data/bossbase
  limit: 2400
features: {grid: [{name: mdnnsd, epochs: 3, crop: 64}, {name: ssgan, epochs: 3, crop: 64}]}
train: {embedder: s-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - mmd-cluster
  - mean-score
payloads: [0.2, 0.4]
