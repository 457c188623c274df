"""`torch.compile(model, backend="fuser")`. PyTorch finds `backend.compile_module` by entry point.

AOTAutograd hands over graphs of ATen ops. Each goes through `support` (which ops are ours),
`tidying`, `products` (which routine multiplies), `partition` (into fusions), `translation` (to the
IR, by `rules`) and `wrapper`.
"""
