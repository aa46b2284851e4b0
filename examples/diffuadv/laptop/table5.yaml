# Table 5: DiffuAdv without each of its parts in turn, beside two controls, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data, and how to run it on the other tasks.
name: diffuadv-table5-laptop
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  limit: 100
victims: [char-cnn]
threat: {edit_rate: 0.15, budget: 60}
attacks:
  # There are more draws than the budget allows, so every row stops at the same number of calls.
  - &diffuadv {name: diffuadv, draws: 60}
  - {<<: *diffuadv, guidance: 0, label: diffuadv-unguided}
  - {<<: *diffuadv, gradient_input: false, label: no-gradient-input}
  - {<<: *diffuadv, early_queries: false, label: no-early-queries}
  - {<<: *diffuadv, refinements: 0, label: no-refinements}
  - {<<: *diffuadv, guidance: 0, gradient_input: false, early_queries: false, label: no-gradient}
  - random-substitution
  - greedy-gradient
