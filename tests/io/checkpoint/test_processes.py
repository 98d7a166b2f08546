import socket
import subprocess
import sys

import numpy as np
from safetensors.numpy import load_file

WORKER = """
import resource, sys
import fluxlet as fl, jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from fluxlet.placement.mesh import DATA_AXIS, data_mesh

address, rank, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = data_mesh(jax.devices())

def model(scale):
    values = scale * np.arange(8192, dtype=np.float32)
    specs = PartitionSpec(DATA_AXIS), PartitionSpec(DATA_AXIS), PartitionSpec()
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    arrays = [jax.make_array_from_callback(values.shape, s, values.__getitem__) for s in shardings]
    return [fl.Param(array) for array in arrays]

fl.save(path, model(1))
for ours, theirs in zip(fl.load(path, model(0)), model(1)):
    assert ours.sharding == theirs.sharding
    assert np.array_equal(ours.value.addressable_data(0), theirs.value.addressable_data(0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    fl.save(path, model(2))
except OSError as error:
    print("refused:", error)
"""


def test_processes_save_and_load_their_shards_together_and_fail_together(path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    commands = [[sys.executable, "-c", WORKER, address, str(rank), path] for rank in range(2)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert "File too large" in outputs[0]
    assert "first process could not save" in outputs[1]
    np.testing.assert_array_equal(list(load_file(path).values()), [np.arange(8192)] * 3)
