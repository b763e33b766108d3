format: 1
prepare: {}
pretrain:
  layers: 2
  width: 8
  heads: 2
  global_every: 2
  seq_len: 24
  batch_size: 8
  steps: 2
  log_every: 1
  eval_every: 100
  eval_sequences: 7
  precision: fp32
  start_at_priors: false
  vocab_size: 64
  held_out_share: 0.15
ingredients: false
soup: false
multitask: false
meta: false
finetune:
  train: reviews.csv
  steps: 2
probe:
  data: mood.txt
report: false
corpus:
- stories.jsonl
model: null
data: null
launcher: null
deepspeed: null
precision: fp32
seed: null
max_minutes: null
dry_run: false
out: null
overwrite: false
