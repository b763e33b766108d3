# Winograd schemas as entailment. Levesque et al. 2012
title: WNLI
kind: classification
text: [sentence1, sentence2]
label: label
labels: [not_entailment, entailment]
metrics: accuracy
folder: WNLI
files: {train: train.tsv, dev: dev.tsv, test: test.tsv}
plain_tabs: true
hub: nyu-mll/glue:wnli
sizes: {train: 635, dev: 71, test: 146}
seq_len: 128
long_texts: cut
epochs: 3
