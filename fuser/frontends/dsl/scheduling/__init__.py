"""Manual scheduling: each tensor has loops, which become the fusion's `Directions`."""
