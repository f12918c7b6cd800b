"""The rollout engines, which generate responses."""
