"""Facts about a fusion: equal axes, layouts and indices."""
