# Table 3: MILGCN beside the mean of a network's probabilities, at the paper's scale.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-table3-full
family: stego
data:
  covers: ../data/bossbase
  tile: 256
  split: [0.5, 0, 0.5]
features: {name: srnet, epochs: 200}
train: {embedder: s-uniward, payloads: [0.2]}
detectors:
  - name: milgcn
    margin: 1  # The paper's contrastive loss has no floor, and can diverge.
    <<: {inputs: standardised, optimiser: sgd, decay: 0.01, epochs: 80, batches: 600, bags: 50, images: 200, paired: false}
  - mean-score
payloads: [0.2]
shares: [0.1, 0.3, 0.5, 0.9, 1]
