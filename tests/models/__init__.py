"""Real models, forward and backward, against eager."""
