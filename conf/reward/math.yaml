# @package _global_
reward:
  functions: [math]
  weights: []
