# An extractor of emotion-cause pairs on a frozen bert-base-chinese, on short texts, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-bert-emotion-cause-laptop
family: text
task: emotion-cause
data:
  path: ../data/data_pair.txt
  longest: 128
victims:
  - {name: bert, tuned_layers: 0}
  - char-cnn
threat: {edit_rate: 0.15, budget: 500}
attacks:
  - {name: diffuadv, pairs_from: char-cnn, draws: 1}
  - whd
