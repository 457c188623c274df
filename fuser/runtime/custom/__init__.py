"""What a custom op's rule and handlers are given, and how their answers join a plan."""
