"""The `FusionDefinition` DSL: nvFuser's Python interface, recorded into the IR."""
