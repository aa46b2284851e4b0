# A plug-in attack beside Square, with and without SAT.
name: sign-hunter
family: blackbox
plugins: [sign_hunter.py]
data:
  train: {name: digits}
  test: {name: digits}
  limit: 128
victims:
  - {name: small-cnn, width: 16, epochs: 8, threads: 1}
threat: {norm: linf, eps: 0.15, budget: 300}
attacks:
  - square
  - sign-hunter
  - {name: sign-hunter, adaptive: true, label: sign-hunter-adaptive}
defenses: [none, sat]
