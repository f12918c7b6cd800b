"""One training step: `ppo.py` has the algorithm, and the other files its stages, its plan and validation."""
