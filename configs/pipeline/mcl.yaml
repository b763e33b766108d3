# The recipe of MCL (Chen et al. 2023), for a cluster. Add --corpus and a --launcher.
deepspeed: zero2
prepare:
pretrain:
  config: mcl-base
# The 14 branches. The authors do not state their length; ours is a tenth of the run.
ingredients:
soup:
  method: weighted
# The median of five seeds, at the best point of a grid. The grid is that of Dou et al. (2019).
finetune:
  task: glue,squad2
  seeds: 5
  lr: [5.0e-6, 1.0e-5, 2.0e-5, 5.0e-5]
  epochs: [3, 5, 10, 20]
report:
