"""The network benchmark's libraries. Their `prepare_call` takes a `NetworkCase`, and `data["inputs"]` as a list."""
