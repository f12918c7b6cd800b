# @package _global_
trainer:
  device: cuda
