# Liu et al. 2019. Adam's constants and the weight decay are assumed, after BERT's.
tasks: glue
pair_head: san
optimizer: adamax
lr: 5.0e-5
beta2: 0.999
epochs: 5
batch_size: 32
seq_len: 512
dropout: 0.1
task_dropout: {mnli: 0.3, cola: 0.05}
