# Table 5: DiffuAdv with and without guidance, beside two controls, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data, and how to run it on the other tasks.
name: diffuadv-table5-laptop
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  limit: 100
victims: [char-cnn]
threat: {edit_rate: 0.15, budget: 500}
attacks:
  - diffuadv
  - {name: diffuadv, guidance: 0, label: diffuadv-unguided}
  - random-substitution
  - greedy-gradient
