# @package _global_
reward:
  functions: [geo3k]
  weights: []
