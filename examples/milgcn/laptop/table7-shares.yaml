# Section 3.2.1: JPEG, by share, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table7-shares-laptop
family: stego
data:
  covers: ../data/bossbase
features: dctr
train: {embedder: j-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - milgcn
payloads: [0.2]
shares: [0.1, 0.3, 0.5, 0.7, 0.9, 1]
