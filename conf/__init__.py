"""The typed config schema, Hydra's config groups and the checks between keys."""
