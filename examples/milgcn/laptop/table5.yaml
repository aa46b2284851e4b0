# Table 5: an unknown embedder in one image of twenty, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table5-laptop
family: stego
data:
  covers: ../data/bossbase
features: spam
train: {embedder: s-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - milgcn
embedders: [hugo, wow, hill, mipod]
payloads: [0.2]
shares: [0.05]
