"""Making probabilities mean what they say: one temperature, or one that depends on the question."""
