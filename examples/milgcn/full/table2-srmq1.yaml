# Table 2: clustering on the rich model, at the paper's scale.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table2-srmq1-full
family: stego
data:
  covers: ../data/bossbase
  tile: 256
  split: [0.5, 0, 0.5]
features: srmq1
train: {embedder: s-uniward, payloads: [0.05, 0.1, 0.2, 0.3, 0.4, 0.5]}
detectors:
  - {name: mmd-cluster, inputs: standardised}
payloads: [0.05, 0.1, 0.2, 0.3, 0.4]
