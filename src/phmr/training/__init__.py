"""Example encoding, batching, the training loop, and the models that are fitted by ridge regression."""
