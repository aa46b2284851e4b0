# Feature squeezing against an attack that ignores it, and against two that do not.
# Put CIFAR-10 or MNIST in data/ beside this file, or set data.train and data.test.
family: blackbox
data: {train: data/train*.parquet, test: data/test.parquet, limit: 100}
victims: [{name: small-cnn, width: 16, epochs: 4, threads: 1}]
threat: {norm: linf, eps: 4/255}
attacks: [pgd, orthogonal-pgd, auto]
defenses: [none, {name: feature-squeezing, false_alarms: 0.05}]
