# SAT against a plain and an adaptive attacker. `make demo` writes the data and runs this.
name: sat-on-digits
family: blackbox
data:
  train: data/train.parquet
  test: data/test.parquet
  limit: 128
victims:
  - {name: small-cnn, width: 16, epochs: 8, threads: 1}
threat: {norm: linf, eps: 0.15, budget: 300}
attacks:
  - square
  - {name: square, loss: scale-free, label: square-adaptive}
defenses: [none, sat]
