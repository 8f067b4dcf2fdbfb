"""The one path from a program to a module or a callable."""
