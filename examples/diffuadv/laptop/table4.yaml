# Table 4: eight attacks on emotion-cause pair extractors, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-table4-laptop
family: text
task: emotion-cause
data:
  path: ../data/data_pair.txt
  limit: 150
victims: [char-cnn, bilstm]
threat: {edit_rate: 0.15, budget: 500}
attacks:
  - {name: diffuadv, refinements: 0}
  - diffuseq
  - cwc
  - ga
  - pgas
  - whd
  - cwa
  - bert-attack
