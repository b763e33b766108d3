# Does a premise entail a hypothesis? Williams et al. 2018
title: MNLI
kind: classification
text: [[sentence1, premise], [sentence2, hypothesis]]
label: [gold_label, label]
labels: [entailment, neutral, contradiction]
metrics: accuracy
folder: MNLI
files:
  train: train.tsv
  dev: dev_matched.tsv
  dev_mismatched: dev_mismatched.tsv
  test: test_matched.tsv
  test_mismatched: test_mismatched.tsv
plain_tabs: true
last_column: gold_label  # a row has one to five annotators' labels before it
hub: nyu-mll/glue:mnli
sizes: {train: 392702, dev: 9815, dev_mismatched: 9832, test: 9796, test_mismatched: 9847}
seq_len: 128
long_texts: cut
epochs: 3
hub_splits:
  dev: validation_matched
  dev_mismatched: validation_mismatched
  test: test_matched
