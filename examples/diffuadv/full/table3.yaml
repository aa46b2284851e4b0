# Table 3: eight attacks on causal-relation extractors, at the paper's size.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-table3-full
family: text
task: causal
data:
  path: ../data/causality.jsonl
  sample: 3000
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
