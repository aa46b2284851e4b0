# How often a detector picks the one guilty user among 100. Fill in the path.
family: stego
data: {covers: covers}
features: spam
train: {embedder: s-uniward, payloads: [0.2, 0.4]}
detectors: [milgcn, mean-score]
embedders: [s-uniward]
payloads: [0, 0.2, 0.4]
shares: [1]
trials: {count: 100, users: 100, images: 200}
