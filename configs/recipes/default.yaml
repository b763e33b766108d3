# Ours. It gave the best encoder for its time at the size of `tiny`: see docs/results.md.
courses: [rtd, std, itd]
auxiliary_losses: [clm, rep]
schedule: mixed
discriminator_weight: 3
start_at_word_vectors: true
