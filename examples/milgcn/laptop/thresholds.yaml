# Section 3.1.3: precision and false positives, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-thresholds-laptop
family: stego
data:
  covers: ../data/bossbase
features: spam
train: {embedder: s-uniward, payloads: [0.4]}
detectors:
  - milgcn
shares: [0, 0.5, 1]
thresholds: [0.5, 0.7, 0.9]
