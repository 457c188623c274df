"""`fd.sched` and `idm`: the calls that change tensors' loops, or ask about them."""
