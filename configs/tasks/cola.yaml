# Is a sentence grammatical? Warstadt et al. 2019
title: CoLA
kind: classification
text: [[sentence, 4]]  # train and dev have no header
label: [label, 2]
labels: [unacceptable, acceptable]
metrics: [mcc, accuracy]
folder: CoLA
files: {train: train.tsv, dev: dev.tsv, test: test.tsv}
plain_tabs: true
hub: nyu-mll/glue:cola
sizes: {train: 8551, dev: 1043, test: 1063}
seq_len: 128
long_texts: cut
epochs: 3
