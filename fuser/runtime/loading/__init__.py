"""From a plan to the tables that the executor runs, linked to their code."""
