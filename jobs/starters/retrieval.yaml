# How far a targeted attack moves a hashing search, and how much a purifier wins back. Fill in the paths.
family: retrieval
data:
  train: train.parquet
  database: train.parquet
  test: queries.parquet
  limit: 64
victims: [{name: dpsh, bits: 32, backbone: small-cnn}]
threat: {norm: linf, eps: 8/255}
attacks: [none, {name: dhta, steps: 200}]
defenses:
  - none
  # The prior should be a diffusers DDPM of images like yours.
  - {name: retpur, prior: google/ddpm-cifar10-32, depth: 100, steps: 5}
