# ELECTRA-Small (Clark et al. 2020). Add `--tokenizer google-bert/bert-base-uncased` for the paper's own vocabulary.
recipe: paper
courses: [rtd]
architecture: electra
layers: 12
width: 256
heads: 4
embedding_width: 128
generator_layers: 12
generator_width: 64
init_std: 0.02
start_at_priors: false
vocab_size: 30522
seq_len: 128
batch_size: 128
steps: 1000000
lr: 5.0e-4
warmup: 0.01  # 10,000 steps
beta2: 0.999
dropout: 0.1
log_every: 100
eval_every: 10000
