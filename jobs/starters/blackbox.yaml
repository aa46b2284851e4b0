# SAT against `square`, which it stops, and `auto`, which adapts to it. It runs as it is, with no download.
name: sat-on-digits
family: blackbox
data:
  # For your own images, give a path instead: a folder of classes, Parquet, .npz or a CSV of paths.
  train: {name: digits}
  test: {name: digits}
  limit: 128
victims:
  # Or timm/resnet50.a1_in1k, or {name: factory, call: "model.py:build"}.
  - {name: small-cnn, width: 16, epochs: 8, threads: 1}
# Without `access`, the attacker also has gradients. Without `budget`, `auto` chooses its own effort.
threat: {norm: linf, eps: 0.15, access: scores, budget: 300}
# Without `attacks`, a campaign runs `auto` alone.
attacks: [auto, square]
defenses: [none, sat]
