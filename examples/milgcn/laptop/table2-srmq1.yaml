# Table 2: clustering on the rich model, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table2-srmq1-laptop
family: stego
data:
  covers: ../data/bossbase
  limit: 200
features: srmq1
train: {embedder: s-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - mmd-cluster
payloads: [0.4]
