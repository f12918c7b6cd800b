# @package _global_
# See recipe/chexone/README.md.
reward:
  functions:
    - recipe.chexone.rewards.reasoned_box
    - recipe.chexone.rewards.choice
    - recipe.chexone.rewards.grounding
    - recipe.chexone.rewards.Report
  weights: []
