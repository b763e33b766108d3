# About two hours on two CPU cores. It is what `--train-minutes 120` chooses at 118 GFLOPS, with fixed steps.
layers: 6
width: 256
heads: 4
sharing: disentangled
seq_len: 128
batch_size: 32
steps: 8000
weight_decay: 0.3
embedding_lr_scale: 0.4
