# Table 2: the embedder is known, at a size for a laptop.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table2-laptop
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
payloads: [0.05, 0.1, 0.2, 0.3, 0.4]
