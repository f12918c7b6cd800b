# @package _global_
# Once the model's config is read, `auto` becomes data_source for a text-only model, and otherwise geo3k.
reward:
  functions: [auto]
  weights: []
