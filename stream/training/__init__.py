"""Neural retraining, shared-model updates between partitions, and the store of the artifacts that both produce."""
