"""Where a step runs: on one device, or on a mesh of devices and processes."""
