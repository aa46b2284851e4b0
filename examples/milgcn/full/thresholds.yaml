# Section 3.1.3: precision and false positives, at the paper's scale.
# docs/milgcn-paper.md says how to give it data.
name: milgcn-thresholds-full
family: stego
data:
  covers: ../data/bossbase
  tile: 256
  split: [0.5, 0, 0.5]
features: {name: mdnnsd, epochs: 100}
train: {embedder: s-uniward, payloads: [0.4]}
detectors:
  - name: milgcn
    margin: 1  # The paper's contrastive loss has no floor, and can diverge.
    <<: {inputs: standardised, optimiser: sgd, decay: 0.01, epochs: 80, batches: 600, bags: 50, images: 200, paired: false}
shares: [0, 0.5, 1]
thresholds: [0.5, 0.7, 0.9]
