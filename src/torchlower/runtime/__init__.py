"""From a user's model to a module, and from a module to something that can be called."""
