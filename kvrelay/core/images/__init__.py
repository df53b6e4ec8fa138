"""Pictures, as the frontend and the workers both must read them. No torch."""
