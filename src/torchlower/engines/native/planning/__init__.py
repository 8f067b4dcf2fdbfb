"""From a graph to steps: layouts, fusion and memory."""
