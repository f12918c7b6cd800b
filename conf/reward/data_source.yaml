# @package _global_
reward:
  functions: [data_source]
  weights: []
