"""The environment that hides all accelerators. It does not import torch, so reward processes start quickly."""

NO_DEVICES = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
