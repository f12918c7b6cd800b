"""Ready-made jobs: each has a YAML file, and may have a folder with its data preparation and rewards."""
