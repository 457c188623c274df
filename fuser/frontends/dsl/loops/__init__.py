"""The loops that each tensor of a definition has, which become the fusion's `Directions`."""
