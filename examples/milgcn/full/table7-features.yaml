# Table 7: clustering on JPEG features, at the paper's scale.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table7-features-full
family: stego
data:
  covers: ../data/bossbase
  tile: 256
  split: [0.5, 0, 0.5]
features: {grid: [pev, jrm]}
train: {embedder: j-uniward, payloads: [0.05, 0.1, 0.2, 0.3, 0.4]}
detectors:
  - {name: mmd-cluster, inputs: standardised}
embedders: [j-uniward]
payloads: [0.05, 0.1, 0.2, 0.3, 0.4]
