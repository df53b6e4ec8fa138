"""LoRA adapters: their slots beside each linear layer, and how a slot is filled."""
