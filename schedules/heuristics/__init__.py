"""The valid configs, the default config and the search space of each template."""
