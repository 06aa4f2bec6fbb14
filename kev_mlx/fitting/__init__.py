"""Small linear models on hidden states: corrections to a model's answers, and shortcuts that skip most of its work."""

DEFAULT_TOLERANCE = 0.02
