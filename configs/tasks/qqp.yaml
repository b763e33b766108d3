# Do two questions ask the same? Iyer et al. 2017
title: QQP
kind: classification
text: [question1, question2]
label: [is_duplicate, label]
labels: [not_duplicate, duplicate]
positive: duplicate
metrics: [accuracy, f1]
folder: QQP
files: {train: train.tsv, dev: dev.tsv, test: test.tsv}
plain_tabs: true
hub: nyu-mll/glue:qqp
sizes: {train: 363846, dev: 40430, test: 390965}
seq_len: 128
long_texts: cut
epochs: 3
ragged: true  # in its first release
