# Normalisation and adversarial training, at a size for a laptop.
# docs/diffuadv-paper.md says how to give it data.
name: diffuadv-defenses-laptop
family: text
task: sentiment
data:
  path: ../data/ChnSentiCorp_htl_all.csv
  text: review
  limit: 100
victims: [char-cnn]
threat: {edit_rate: 0.15, budget: 500}
defenses: [none, normalise, adv-train]
attacks:
  - diffuadv
  - cwc
  - pgas
  - whd
