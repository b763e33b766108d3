# About three minutes on two CPU cores. It is what `multicourse pretrain` trains without a corpus.
layers: 3
width: 64
steps: 1500
