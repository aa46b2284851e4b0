# Table 2: eight attacks on sentiment classifiers, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-table2-laptop
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  limit: 100
victims: [char-cnn, bilstm, transformer, mean-embedding]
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
