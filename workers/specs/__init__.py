"""What the driver tells a worker about the model to build."""
