# The Recognising Textual Entailment challenges. Dagan, Bar-Haim, Giampiccolo, Bentivogli et al. 2006 to 2009
title: RTE
kind: classification
text: [[sentence1, premise], [sentence2, hypothesis]]
label: label
labels: [entailment, not_entailment]
metrics: accuracy
folder: RTE
files: {train: train.tsv, dev: dev.tsv, test: test.tsv}
plain_tabs: true
hub: nyu-mll/glue:rte
sizes: {train: 2490, dev: 277, test: 3000}
epochs: 10
seq_len: 256
long_texts: cut
