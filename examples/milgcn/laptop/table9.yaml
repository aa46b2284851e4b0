# Table 9: parameters, FLOPs and time, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table9-laptop
family: stego
data:
  covers: ../data/bossbase
features: spam
train: {embedder: s-uniward, payloads: [0.1, 0.2, 0.4]}
detectors:
  - milgcn
  - {name: milgcn, label: milgcn-mf, normalisation: mean-first}
  - sagcn
  - gcn
  - gat
  - graphsage
  - agnn
  - diffpool
  - {name: milnn, label: milnn-self}
  - {name: milnn, label: milnn-git, variant: git}
  - mean-score
  - {name: mean-score, label: mean-logit, inputs: logit}
  - mmd-cluster
  - lof
payloads: [0.4]
cost: true
