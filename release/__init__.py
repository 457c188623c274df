"""What builds fuser's wheels. It is not installed."""
