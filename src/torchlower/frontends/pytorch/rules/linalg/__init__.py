"""Factorizations, solvers and eigenvalues.

Each loop step updates a whole batch of whole matrices under a mask, so no shape depends on the step, and the module's
size does not depend on the matrices' sizes.
"""
