"""Params, Buffers and random streams, and where their values are kept under a transform."""
