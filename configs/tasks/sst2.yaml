# The sentiment of a film review. Socher et al. 2013
title: SST-2
kind: classification
text: sentence
label: label
labels: [negative, positive]
metrics: accuracy
folder: SST-2
files: {train: train.tsv, dev: dev.tsv, test: test.tsv}
plain_tabs: true
hub: nyu-mll/glue:sst2
sizes: {train: 67349, dev: 872, test: 1821}
seq_len: 128
long_texts: cut
epochs: 3
