# All twelve layers of bert-base-chinese as the victim, on short reviews, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-bert-laptop
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  longest: 40
  limit: 30
victims:
  - {name: bert, tuned_layers: 2, epochs: 1, rate: 2e-4}
threat: {edit_rate: 0.15, budget: 60}
attacks:
  - {name: diffuadv, pairs_from: char-cnn}
  - {name: diffuadv, pairs_from: char-cnn, guidance: 0, label: diffuadv-unguided}
  - greedy-gradient
  - whd
