"""Register tiles, and the loads and stores around them."""
