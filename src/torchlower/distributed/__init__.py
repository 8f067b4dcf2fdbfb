"""Programs on a mesh of devices."""
