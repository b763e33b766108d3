# Dou et al. 2019. The tasks and Adam's second constant are assumed.
tasks: [sst2, qqp, mnli, qnli]
algorithm: reptile
inner_steps: 5
inner_lr: 1.0e-3
tasks_per_step: 8
lr: 5.0e-5
beta2: 0.999
epochs: 5
batch_size: 32
seq_len: 80
dropout: 0.1
clip: 0
