"""From a program to one functional ATen graph, and from that to the IR."""
