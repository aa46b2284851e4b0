# Table 7: clustering on JPEG features, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table7-features-laptop
family: stego
data:
  covers: ../data/bossbase
  limit: 600
features: {grid: [pev, jrm]}
train: {embedder: j-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - mmd-cluster
embedders: [j-uniward, nsf5]
payloads: [0.4]
