# Table 4: images per user, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table4-laptop
family: stego
data:
  covers: ../data/bossbase
features: spam
train: {embedder: s-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - milgcn
  - sagcn
payloads: [0.05, 0.1, 0.2, 0.3, 0.4]
trials: {images: [100, 200, 400, 600]}
