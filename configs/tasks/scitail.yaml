# Entailment from science exams. Khot et al. 2018
title: SciTail
kind: classification
text: [[premise, sentence1, 1], [hypothesis, sentence2, 2]]  # its files have no header
label: [label, gold_label, 3]
labels: [neutral, entails]
metrics: accuracy
folder: SciTail
files:
  train: [tsv_format/scitail_1.0_train.tsv, scitail_1.0_train.tsv]
  dev: [tsv_format/scitail_1.0_dev.tsv, scitail_1.0_dev.tsv]
  test: [tsv_format/scitail_1.0_test.tsv, scitail_1.0_test.tsv]
plain_tabs: true
sizes: {train: 23596, dev: 1304, test: 2126}
seq_len: 128
long_texts: cut
epochs: 3
hub: allenai/scitail:snli_format  # the hub's tsv_format has lost 499 rows to quotation marks
