# Every stage in a few minutes on two CPU cores, with no download. It shows the steps, and its model is a toy.
prepare:
pretrain:
  config: demo
ingredients:
  only: re-mlm,re-slm,re-rtd
  steps: 40
soup:
  method: greedy
multitask:
  tasks: demo:packages,demo:kinds
  epochs: 2
finetune:
  train: demo:packages
report:
