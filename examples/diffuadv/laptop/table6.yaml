# Table 6: the perplexity of each attack's texts, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data, and how to run it on the other tasks.
name: diffuadv-table6-laptop
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  limit: 100
victims: [char-cnn]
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
