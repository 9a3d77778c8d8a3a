"""The tuning log's format, and the lookup of a workload's records."""
