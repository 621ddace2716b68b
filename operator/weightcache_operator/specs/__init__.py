"""Pure builders of the objects that a WeightCache needs."""
