# ELECTRA-Base (Clark et al. 2020). Add `--tokenizer google-bert/bert-base-uncased` for the paper's own vocabulary.
recipe: paper
courses: [rtd]
architecture: electra
layers: 12
width: 768
heads: 12
generator_layers: 12
generator_width: 256
init_std: 0.02
start_at_priors: false
vocab_size: 30522
seq_len: 512
batch_size: 256
steps: 766000
lr: 2.0e-4
warmup: 0.013055  # 10,000 steps
beta2: 0.999
dropout: 0.1
log_every: 100
eval_every: 10000
