# RetPur with votes, before a hash model tuned on purified images. It aims at the paper's "within 2 points of clean".
# At a size for a laptop. docs/retpur-paper.md says how to give it data.
name: retpur-best-laptop
family: retrieval
data:
  train: ../data/cifar10
  test: ../data/cifar10
  limit: 256
victims:
  - name: purifier-tuned
    base: dpsh
    purifier: {name: diffpure, prior: google/ddpm-cifar10-32, depth: 100, steps: 1}
    images: 1500
    rate: 0.0001
threat: {norm: linf, eps: 8/255, draws: 1}
attacks:
  - none
  - {name: dhta, steps: 200}
defenses:
  - none
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, steps: 1, votes: 4}
