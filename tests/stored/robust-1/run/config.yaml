format: 1
text_field: []
label_field: null
kind: null
encoding: null
decimal: auto
sheet: null
skip_bad_lines: false
seq_len: null
overlap: null
max_answer_tokens: null
operations:
- replace
- insert
- swap
- delete
alpha: 0.1
synonyms: none
sources: []
first_stage: []
mix_in: false
source_weights: {}
importance: false
plain_options: {}
fomaml_options: {}
maml_options: {}
model: qa
train:
- train
test:
- test
lr:
- 0.001
choosing_share: 0.33
epochs: 3.0
steps: 2
batch_size: 16
seeds: 2
seed: 0
augment: 0.8
precision: auto
micro_batch_size: null
max_minutes: null
out: null
overwrite: false
