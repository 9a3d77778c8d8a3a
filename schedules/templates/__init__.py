"""Loop nests. Each module plans one kind of stage as frozen values, and emits that plan."""
