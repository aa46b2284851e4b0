# Tables 5 to 9 and 17: TA-DCH on the cross-modal models, and purified clean queries.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-table5-laptop
family: retrieval
data:
  train: ../data/pairs/train.parquet
  test: ../data/pairs/test.parquet
  size: 64
  limit: 64
victims:
  - {name: dadh, hidden: [1024, 512], epochs: 15, rate: 0.001}
  - {name: dgcpn, hidden: 512, epochs: 8, text_weight: 0.3}
  - {name: cpah, epochs: 15, rate: 0.001}
  - {name: djsrh, hidden: 512, words: 1024, epochs: 10, optimiser: adam, rate: 0.001, backbone_rate: 0, text_weight: 0.1}
threat: {norm: linf, eps: 8/255}
attacks:
  - none
  - {name: ta-dch, width: 8, blocks: 2, epochs: 5, rate: 0.002, prototype_updates: 300, fidelity: 50}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, steps: 1}
