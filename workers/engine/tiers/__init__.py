"""The cache beyond the device: the books of host memory and disk, and fetches from those and from peers."""
