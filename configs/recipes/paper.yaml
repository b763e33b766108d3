# The method of MCL (Chen et al. 2023). With `--courses rtd`, it is ELECTRA's (Clark et al. 2020).
courses: [rtd, std, itd, re-rtd, re-std]
auxiliary_losses: []
schedule: full
discriminator_weight: 50
start_at_word_vectors: false
