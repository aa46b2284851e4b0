# How far a targeted attack moves a hashing search.
# It needs the extra `retrieval`, and runs as it is, with no download.
name: dhta-on-digits
family: retrieval
data:
  # For your own images, give paths instead, and a `database` if it is not the training data.
  train: {name: digits}
  test: {name: digits}
  limit: 64
victims: [{name: dpsh, bits: 32, backbone: {name: small-cnn, width: 16}, epochs: 8, threads: 1}]
threat: {norm: linf, eps: 0.2}
attacks: [none, {name: dhta, steps: 50}]
# A purifier needs a diffusers DDPM of images like yours: {name: retpur, prior: google/ddpm-cifar10-32}.
defenses: [none]
