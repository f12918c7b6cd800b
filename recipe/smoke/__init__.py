"""A short job on a tiny model that shows that an installation works."""
