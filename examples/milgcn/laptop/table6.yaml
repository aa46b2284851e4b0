# Table 6: trained on HILL, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table6-laptop
family: stego
data:
  covers: ../data/bossbase
features: spam
train: {embedder: hill, payloads: [0.1, 0.2, 0.4]}
detectors:
  - milgcn
embedders: [hugo, wow, hill, mipod]
payloads: [0.2]
shares: [0.1, 0.3]
