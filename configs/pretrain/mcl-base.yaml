# The base setting of MCL (Chen et al. 2023), with all five courses.
recipe: paper
courses: [rtd, std, itd, re-rtd, re-std]
layers: 12
width: 768
heads: 12
cased: true
steps: 125000
# The authors do not state the rest. These are our choices, after COCO-LM.
architecture: mpnet
generator_layers: 4
init_std: 0.02
start_at_priors: false
vocab_size: 64000
seq_len: 512
batch_size: 2048
lr: 5.0e-4
warmup: 0.08  # 10,000 steps
clip: 2.0
dropout: 0.1
log_every: 100
eval_every: 2500
