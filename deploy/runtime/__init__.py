"""What runs on Ray: the actors, their placement and health, the roster, and the private Ray."""
