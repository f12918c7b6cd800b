"""Turns a command line into one `Config` for each run."""
