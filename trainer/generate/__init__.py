"""`python -m trainer.generate`: generates and scores responses without a trainer, and writes them as a data set."""
