"""System One requests and responses, and the exact text and tokens that the weights were trained on."""
