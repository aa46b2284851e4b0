# Table 3: MILGCN beside the mean of a network's probabilities, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table3-laptop
family: stego
data:
  covers: ../data/bossbase
features: {name: xunet, epochs: 12, crop: 64}
train: {embedder: s-uniward, payloads: [0.4]}
detectors:
  - milgcn
  - mean-score
payloads: [0.2, 0.4]
shares: [0.1, 0.3, 0.5, 0.9, 1]
