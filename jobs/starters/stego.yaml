# How often a detector picks the one guilty user among 20. It needs the extra `stego`, and runs as it is.
name: milgcn-on-generated-covers
family: stego
# These covers are generated, and far easier than photographs. Give a few thousand innocent images of your own.
data: {covers: generated-covers}
features: spam
train: {embedder: s-uniward, payloads: [0.2, 0.4]}
detectors: [{name: milgcn, epochs: 2}, mean-score]
embedders: [s-uniward]
payloads: [0, 0.2, 0.4]
shares: [1]
trials: {count: 50, users: 20, images: 20}
