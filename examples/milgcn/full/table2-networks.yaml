# Table 2: clustering on the features of other networks, at the paper's scale.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table2-networks-full
family: stego
data:
  covers: ../data/bossbase
  tile: 256
  split: [0.5, 0, 0.5]
features: {grid: [{name: xunet, epochs: 100}, {name: ssgan, epochs: 100}]}
train: {embedder: s-uniward, payloads: [0.05, 0.1, 0.2, 0.3, 0.4, 0.5]}
detectors:
  - {name: mmd-cluster, inputs: standardised}
payloads: [0.05, 0.1, 0.2, 0.3, 0.4]
