"""One training step; `ppo.py` has the algorithm, and the other files have its stages."""
