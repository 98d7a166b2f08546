"""What a kernel is, and how a back end is chosen for it."""
