"""The RL formulas on tensors: advantages, losses, KL terms and rollout correction."""
