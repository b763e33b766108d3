# Entailment between picture captions. Bowman et al. 2015
title: SNLI
kind: classification
text: [[sentence1, premise], [sentence2, hypothesis]]
label: [gold_label, label]
labels: [entailment, neutral, contradiction]
metrics: accuracy
folder: SNLI
files:
  train: [train.tsv, snli_1.0_train.jsonl, snli_1.0_train.txt]
  dev: [dev.tsv, snli_1.0_dev.jsonl, snli_1.0_dev.txt]
  test: [test.tsv, snli_1.0_test.jsonl, snli_1.0_test.txt]
plain_tabs: true
last_column: gold_label  # a row has one to five annotators' labels before it
sizes: {train: 549367, dev: 9842, test: 9824}
seq_len: 128
long_texts: cut
epochs: 3
hub: stanfordnlp/snli
