# Whether edits that a reader barely notices change a Chinese sentiment model's answers.
# It needs the extra `text`, and runs as it is, with no download.
name: homophones-on-generated-reviews
family: text
task: sentiment
# These reviews are generated from a few phrases. Give a CSV, JSON or Parquet file of your own.
data: {path: generated-reviews.csv, text: review, label: label, limit: 40}
# Without this line, models start from the embeddings of bert-base-chinese (400 MB), as real data deserves.
embeddings: null
victims: [{name: char-cnn, epochs: 8, threads: 1}]
threat: {edit_rate: 0.15, budget: 50}
# With real data, add `diffuadv`.
attacks: [whd, random-substitution]
defenses: [none]
