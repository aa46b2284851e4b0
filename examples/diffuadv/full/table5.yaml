# Table 5: DiffuAdv with and without guidance, beside two controls, at the paper's size.
# docs/diffuadv-paper.md says how to give it data, and how to run it on the other tasks.
name: diffuadv-table5-full
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  sample: 3000
victims: [char-cnn]
threat: {edit_rate: 0.15, budget: 500}
attacks:
  - &diffuadv
    name: diffuadv
    refinements: 0
    draws: 500  # More than the budget allows, so that every row may make the same calls.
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
  - {<<: *diffuadv, guidance: 0, label: diffuadv-unguided}
  - {name: random-substitution, draws: 500}
  - greedy-gradient
