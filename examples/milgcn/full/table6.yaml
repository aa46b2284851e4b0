# Table 6: trained on HILL, at the paper's scale.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table6-full
family: stego
data:
  covers: ../data/bossbase
  tile: 256
  split: [0.5, 0, 0.5]
features: {name: mdnnsd, epochs: 100}
train: {embedder: hill, payloads: [0.05, 0.1, 0.2, 0.3, 0.4, 0.5]}
detectors:
  - name: milgcn
    margin: 1  # The paper's contrastive loss has no floor, and can diverge.
    <<: {inputs: standardised, optimiser: sgd, decay: 0.01, epochs: 80, batches: 600, bags: 50, images: 200, paired: false}
embedders: [hugo, wow, hill, mipod]
payloads: [0.2]
shares: [0.1, 0.3]
