# Whether edits that a reader barely notices change a Chinese sentiment model's answers. Fill in the path.
family: text
task: sentiment
data: {path: reviews.csv, text: review, label: label, limit: 100}
victims: [char-cnn]
threat: {edit_rate: 0.15, budget: 500}
attacks: [diffuadv, whd, random-substitution]
defenses: [none]
