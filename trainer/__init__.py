"""The driver: it checks a job, starts the workers and runs the training loop."""
