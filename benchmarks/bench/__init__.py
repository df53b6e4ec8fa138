"""`kvrelay bench`: workloads, the load generator, saved runs and reports."""
