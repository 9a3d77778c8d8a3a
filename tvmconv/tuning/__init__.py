"""Auto-tuning: the search for each stage's fastest config, and its measurement on this machine or on boards."""
