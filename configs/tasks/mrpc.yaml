# Are two news sentences paraphrases? Dolan and Brockett 2005
title: MRPC
kind: classification
text: [["#1 String", sentence1], ["#2 String", sentence2]]
label: [Quality, label]
labels: [not_equivalent, equivalent]
positive: equivalent
metrics: [accuracy, f1]
folder: MRPC
files: {train: train.tsv, dev: dev.tsv, test: test.tsv}
plain_tabs: true
hub: nyu-mll/glue:mrpc
sizes: {train: 3668, dev: 408, test: 1725}
seq_len: 128
long_texts: cut
epochs: 3
