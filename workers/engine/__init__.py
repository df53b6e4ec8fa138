"""A worker's logic, with no torch, socket or clock. Read `step`, `sequence`, `scheduler`, `engine` and then `turn`."""
