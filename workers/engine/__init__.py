"""A worker's logic: the scheduler, its sequences and the block pool. It imports no torch, socket or clock."""
