# Table 9: parameters, FLOPs and time, at the paper's scale.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table9-full
family: stego
data:
  covers: ../data/bossbase
  tile: 256
  split: [0.5, 0, 0.5]
features: {name: mdnnsd, epochs: 100}
train: {embedder: s-uniward, payloads: [0.05, 0.1, 0.2, 0.3, 0.4, 0.5]}
detectors:
  - name: milgcn
    margin: 1  # The paper's contrastive loss has no floor, and can diverge.
    <<: &paper {inputs: standardised, optimiser: sgd, decay: 0.01, epochs: 80, batches: 600, bags: 50, images: 200, paired: false}
  - {<<: *paper, name: milgcn, label: milgcn-mf, normalisation: mean-first, margin: 1}
  - {<<: *paper, name: sagcn}
  - {<<: *paper, name: gcn}
  - {<<: *paper, name: gat}
  - {<<: *paper, name: graphsage}
  - {<<: *paper, name: agnn}
  - {<<: *paper, name: diffpool}
  - {<<: *paper, name: milnn, label: milnn-self}
  - {<<: *paper, name: milnn, label: milnn-git, variant: git}
  - mean-score
  - {name: mean-score, label: mean-logit, inputs: logit}
  - {name: mmd-cluster, inputs: standardised}
  - lof
payloads: [0.4]
cost: true
