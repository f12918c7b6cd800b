"""Sends responses to the reward workers, and combines what they return into scores."""
