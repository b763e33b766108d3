# How alike are two sentences? Cer et al. 2017
title: STS-B
kind: regression
text: [sentence1, sentence2]
label: [score, label]
metrics: [spearman, pearson]
folder: STS-B
files: {train: train.tsv, dev: dev.tsv, test: test.tsv}
plain_tabs: true
hub: nyu-mll/glue:stsb
sizes: {train: 5749, dev: 1500, test: 1379}
seq_len: 128
long_texts: cut
epochs: 10
bounds: [0, 5]
