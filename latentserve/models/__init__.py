"""Model families: weights in, hidden states and logits out."""
