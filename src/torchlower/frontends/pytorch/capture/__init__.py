"""From a PyTorch program to a functional ATen graph and its signature.

The graphs here are plain `fx.Graph`s with no module. A node's `meta` holds its example value ("val"), its
`Location` ("location") and, for `get_attr`, the tensor or subgraph itself ("attribute").
"""
