# All twelve layers of bert-base-chinese as the victim, on short reviews, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-bert-laptop
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  longest: 32
  limit: 120
victims:
  - {name: bert, tuned_layers: 2, epochs: 1, batch: 8, rate: 2e-4}
threat: {edit_rate: 0.15, budget: 500}
shard: 20
attacks:
  - {name: diffuadv, pairs_from: char-cnn, draws: 1}
  - whd
