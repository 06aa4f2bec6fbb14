"""Fine-tuning: an adapter (or every weight) and the pointer head, through the forward pass that serves them."""
