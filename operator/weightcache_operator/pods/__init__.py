"""Pure builders of the pods that a WeightCache needs, and of the objects that those use."""
