# Table 6: the perplexity of each attack's texts, at the paper's size.
# docs/diffuadv-paper.md says how to give it data, and how to run it on the other tasks.
name: diffuadv-table6-full
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  limit: 1000
victims: [char-cnn]
threat: {edit_rate: 0.15, budget: 500}
attacks:
  - &diffuadv
    name: diffuadv
    refinements: 0
    pairs: 2100
    steps: 25
    training: &training {width: 128, updates: 3000, rate: 0.001}
    teachers:
      - &diffuseq
        name: diffuseq
        pairs: 2100
        steps: 25
        training: *training
        teachers: [cwc, ga, pgas, whd, cwa, bert-attack]
      - cwc
      - ga
      - pgas
      - whd
      - cwa
      - bert-attack
  - *diffuseq
  - cwc
  - ga
  - pgas
  - whd
  - cwa
  - bert-attack
