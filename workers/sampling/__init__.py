"""From logits to tokens: penalties, grammar masks, the sampler and log probabilities."""
