# @package _global_
trainer:
  device: cpu
