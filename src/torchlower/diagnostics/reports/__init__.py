"""Failure reports: the smallest part of a program that still fails, as a script with none of the user's values."""
