"""What words mean: vectors, WordNet, and soft-target matrices."""
