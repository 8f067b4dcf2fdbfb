"""What a kernel computes: integer indices, scalar expressions, and the memory that they address."""
