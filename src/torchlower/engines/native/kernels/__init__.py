"""The kernels: generic loops for any formula, and templates for what is heavy."""
