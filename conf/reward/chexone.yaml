# @package _global_
# See recipe/chexone_qwen25vl_3b/README.md.
reward:
  functions:
    - recipe.chexone_qwen25vl_3b.rewards.reasoned_box
    - recipe.chexone_qwen25vl_3b.rewards.choice
    - recipe.chexone_qwen25vl_3b.rewards.grounding
    - recipe.chexone_qwen25vl_3b.rewards.Report
  weights: []
