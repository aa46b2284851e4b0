# Tables 5 to 9 and 17: TA-DCH on the cross-modal models, and purified clean queries.
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-table5-laptop
family: retrieval
data:
  train: ../data/pairs/train.parquet
  test: ../data/pairs/test.parquet
  size: 32
  limit: 128
victims:
  # So small a generator learns no attack on the default backbone. This one has seen the labels, though.
  - {name: dadh, backbone: small-cnn, hidden: [1024, 512], epochs: 15, rate: 0.001}
  - {name: dgcpn, backbone: small-cnn, hidden: 512, epochs: 8, text_weight: 0.3}
  - {name: cpah, backbone: small-cnn, epochs: 15, rate: 0.001}
  - name: djsrh
    backbone: small-cnn
    hidden: 512
    words: 1024
    epochs: 10
    optimiser: adam
    rate: 0.001
    backbone_rate: 0
    text_weight: 0.1
threat: {norm: linf, eps: 8/255}
attacks:
  - none
  - {name: ta-dch, width: 8, blocks: 2, epochs: 20, rate: 0.002, prototype_updates: 300, fidelity: 5}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, steps: 1}
