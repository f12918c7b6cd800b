"""Episodes: their progress on the driver, and the workers that run their environments and encode the observations."""
