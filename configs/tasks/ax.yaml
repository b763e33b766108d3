# GLUE's diagnostic set, for a model trained on MNLI. Wang et al. 2019
title: AX
kind: classification
text: [[sentence1, premise], [sentence2, hypothesis]]
label: [gold_label, label]
labels: [entailment, neutral, contradiction]
metrics: [mcc, accuracy]
files: {test: [diagnostic.tsv, AX.tsv]}
plain_tabs: true
hub: nyu-mll/glue:ax
sizes: {test: 1104}
seq_len: 128
long_texts: cut
folder: diagnostic
