"""Who gets a row, blocks and a share of each step, and who gives way."""
