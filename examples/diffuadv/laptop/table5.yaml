# Table 5: DiffuAdv without each of its uses of the gradient, beside two controls, at a size for a laptop.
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
  - {name: diffuadv, gradient_input: false, label: no-gradient-input}
  - {name: diffuadv, early_queries: false, label: no-early-queries}
  # With one query a draw, this may make as many calls as the others.
  - {name: diffuadv, guidance: 0, gradient_input: false, early_queries: false, draws: 137, label: no-gradient}
  - random-substitution
  - greedy-gradient
