# @package _global_
trainer:
  device: ${detected_device:}
