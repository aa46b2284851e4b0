# Table 4: eight attacks on emotion-cause pair extractors, at the paper's size.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-table4-full
family: text
task: emotion-cause
data:
  path: ../data/data_pair.txt
victims: [char-cnn, bilstm, transformer]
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
