"""Scores of expressions as text. Nothing here imports torch."""
