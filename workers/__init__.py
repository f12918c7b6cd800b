"""The code that runs in worker processes: models, training backends, rollout engines and rewards."""
