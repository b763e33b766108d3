# About three minutes on two CPU cores. The defaults are this preset: see `multicourse pretrain --print-config`.
