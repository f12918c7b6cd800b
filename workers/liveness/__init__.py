"""Reports whether a worker process is alive and making progress."""
