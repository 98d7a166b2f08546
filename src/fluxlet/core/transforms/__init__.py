"""Gradients, `vmap`, control flow and shape inference, all aware of handles."""
