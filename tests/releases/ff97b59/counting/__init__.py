"""A model that torchlower built."""

from .counting import ArgumentError, LoadError, Model, load

__all__ = ["ArgumentError", "LoadError", "Model", "load"]
