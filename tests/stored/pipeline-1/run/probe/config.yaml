format: 1
pooling: mean
text_field: []
encoding: null
seq_len: null
precision: auto
seed: 0
model:
- run/pretrain
data:
- mood.txt
corpus: []
tasks: []
rows: null
conjunctions:
- and
- but
- or
- so
- yet
classifier: linear
random_weights: true
out: null
overwrite: false
