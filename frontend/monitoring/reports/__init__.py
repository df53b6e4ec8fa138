"""What the routes say of the cluster: its verdict, its state, its status and its metrics."""
