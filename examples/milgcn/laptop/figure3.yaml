# Figure 3: the embedder is unknown, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-figure3-laptop
family: stego
data:
  covers: ../data/bossbase
features: spam
train: {embedder: s-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - milgcn
  - sagcn
  - gcn
  - gat
  - graphsage
  - agnn
  - diffpool
embedders: [hugo, wow, hill, mipod]
payloads: [0.2]
shares: [0.1, 0.3, 0.5, 0.9, 1]
