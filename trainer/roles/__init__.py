"""The driver's handles on the actor, rollout, reference, critic and reward worker groups."""
