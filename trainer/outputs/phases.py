"""The title of each phase that has a `timing_s/` metric, for the progress bar and the report."""

IN_STEP = {
    "update_weights": "Weight sync",
    "data": "Waiting for data",
    "gen": "Generation",
    "gen_max": "Greedy baselines",
    "reward": "Waiting for rewards",
    "old_log_prob": "Old log-probs",
    "ref": "Reference",
    "values": "Values",
    "teacher": "Teacher",
    "adv": "Advantages",
    "update_critic": "Critic update",
    "update_actor": "Actor update",
}
BETWEEN_STEPS = {"testing": "Validation", "save_checkpoint": "Checkpoints"}
