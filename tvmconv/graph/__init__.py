"""A network as immutable nodes, and the passes that turn it into stages."""
