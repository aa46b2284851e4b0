# Table 7: JPEG, and the embedder is known, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table7-laptop
family: stego
data:
  covers: ../data/bossbase
features: dctr
train: {embedder: j-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - milgcn
  - sagcn
  - gcn
  - gat
  - graphsage
  - agnn
  - diffpool
  - mean-score
payloads: [0.05, 0.1, 0.2, 0.3, 0.4]
