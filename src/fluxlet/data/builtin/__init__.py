"""The data sets that come with Fluxlet, and their download and file format."""
