"""Losses: tensors in, a scalar out. Equation numbers are those of Panagiaris et al. (2020)."""

from refgen.losses.sequence import expected_risk, policy_gradient
from refgen.losses.token import CrossEntropy, TokenLoss

__all__ = ["CrossEntropy", "TokenLoss", "expected_risk", "policy_gradient"]
