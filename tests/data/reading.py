"""The ways to read a DataLoader."""

import numpy as np

READERS = [{"prefetch": 0}, {}, {"workers": 3}]


def epoch(loader):
    return [np.asarray(batch).tolist() for batch in loader]
