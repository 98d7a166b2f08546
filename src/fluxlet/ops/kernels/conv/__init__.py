"""Convolution: its description, its derivatives and its CPU algorithms."""
