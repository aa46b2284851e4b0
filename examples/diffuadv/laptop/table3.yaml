# Table 3: eight attacks on causal-relation extractors, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-table3-laptop
family: text
task: causal
data:
  path: ../data/causality.jsonl
  longest: 128
  limit: 600
victims: [char-cnn, bilstm]
threat: {edit_rate: 0.15, budget: 500}
attacks:
  # Only texts that the victim gets right can become pairs, and here those are few.
  - {name: diffuadv, refinements: 0, pairs: 3400}
  - {name: diffuseq, pairs: 3400}
  - cwc
  - ga
  - pgas
  - whd
  - cwa
  - bert-attack
