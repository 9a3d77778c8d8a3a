"""Sample inputs, expected outputs, and their comparison with a kernel's results."""
