# @package _global_
trainer:
  device: npu
