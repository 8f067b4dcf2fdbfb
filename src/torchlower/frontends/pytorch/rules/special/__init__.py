"""The special functions. Their coefficients are computed from their definitions when first needed."""
