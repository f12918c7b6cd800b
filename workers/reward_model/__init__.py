"""The reward model role: a scalar-head model that scores responses, or a chat model that is served for rewards."""
