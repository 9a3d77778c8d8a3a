"""TIR construction: statements, vector operations and math functions."""
