"""The device mesh that data-parallel training runs on."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

DATA_AXIS = "fluxlet_data"
"""Under a mesh with just this axis, the native kernels run on each shard of the batch."""


def data_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """A one-axis mesh over `devices`, on which the compiler propagates shardings."""
    return Mesh(np.array(devices), (DATA_AXIS,), axis_types=(AxisType.Auto,))
