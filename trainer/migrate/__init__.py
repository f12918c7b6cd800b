"""Translates slime and ms-swift commands into LookOnce overrides."""
