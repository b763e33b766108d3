format: 1
precision: auto
deepspeed: null
recompute_activations: false
out: null
overwrite: false
micro_batch_size: null
max_minutes: null
log_every: 10
eval_every: 1000000000
save_every: null
save_minutes: 10.0
keep_checkpoints: 2
dry_run: false
seed: 0
train_minutes: null
warmup: 0.1
weight_decay: 0.01
beta1: 0.9
beta2: 0.98
epsilon: 1.0e-06
clip: 1.0
dropout: null
seq_len: null
overlap: null
max_answer_tokens: null
text_field: []
label_field: null
kind: null
encoding: null
decimal: auto
sheet: null
skip_bad_lines: false
operations:
- replace
- insert
- swap
- delete
alpha: 0.1
synonyms: auto
model: qa
task: []
data: null
train:
- robust_stop/questions/all/north.json
dev:
- robust_stop/questions/choosing/north.json
dev_share: null
fraction: null
shots: null
lr:
- 0.001
epochs:
- 3.0
steps: 2
seeds:
- 2
head: null
head_seed: 0
batch_size: 16
layer_decay: 0.9
patience: 5
metric: null
candidates: 8
augment: 0.0
