# A plug-in attack beside Square, with and without SAT. `python ../demo/digits.py` writes the data.
name: sign-hunter
family: blackbox
plugins: [sign_hunter.py]
data:
  train: ../demo/data/train.parquet
  test: ../demo/data/test.parquet
  limit: 128
victims:
  - {name: small-cnn, width: 16, epochs: 8, threads: 1}
threat: {norm: linf, eps: 0.15, budget: 300}
attacks:
  - square
  - sign-hunter
  - {name: sign-hunter, adaptive: true, label: sign-hunter-adaptive}
defenses: [none, sat]
