# Which sentence of its paragraph answers a question? From SQuAD 1.1, Rajpurkar et al. 2016
title: SQuAD ranking
kind: ranking
folder: squad
files: {train: [train-v1.1.json, train-v1.1*.json*], dev: [dev-v1.1.json, dev-v1.1.json.*]}
hub: rajpurkar/squad
sizes: {train: 400000}  # about five sentences for each of 87,599 questions
seq_len: 128
epochs: 2
