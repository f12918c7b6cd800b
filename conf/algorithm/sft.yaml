# @package _global_
algorithm:
  sft:
    enable: true
