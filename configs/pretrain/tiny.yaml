# About ten minutes on two CPU cores. Tuned on Wikipedia and books.
layers: 4
width: 128
heads: 4
sharing: disentangled
steps: 3500
lr: 1.5e-3
