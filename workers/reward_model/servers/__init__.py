"""The code that runs in a served reward model's own process, whose Python may have only the engine."""
