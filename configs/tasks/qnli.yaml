# Does a sentence answer a question? From SQuAD, Rajpurkar et al. 2016
title: QNLI
kind: classification
text: [question, sentence]
label: label
labels: [entailment, not_entailment]
metrics: accuracy
folder: QNLI
files: {train: train.tsv, dev: dev.tsv, test: test.tsv}
plain_tabs: true
hub: nyu-mll/glue:qnli
sizes: {train: 104743, dev: 5463, test: 5463}
seq_len: 128
long_texts: cut
epochs: 3
