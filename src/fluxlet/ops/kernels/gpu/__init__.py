"""Back ends for GPUs."""
