"""Checks a job's config, data, rewards and memory before it takes an accelerator."""
