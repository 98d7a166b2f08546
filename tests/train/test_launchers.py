import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import fluxlet as fl
from tests.processes import free_address


def open_mpi(rank, count, here=None):
    here = here or count
    numbers = {"RANK": rank, "SIZE": count, "LOCAL_RANK": rank % here, "LOCAL_SIZE": here}
    world = {f"OMPI_COMM_WORLD_{name}": str(number) for name, number in numbers.items()}
    return world | {"PMIX_NAMESPACE": "prterun-node-1234@1"}


def slurm(tasks, node=0, index=0):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(index),
    }


def gpus(count):
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


OPEN_MPI_4 = {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.1:34911"}


@pytest.fixture
def launch(monkeypatch):
    """Calls `init` in only the given environment, and returns the arguments that JAX gets."""

    def run(env, *args, **options):
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", env)
            patch.setattr(jax.distributed, "initialize", lambda *given, **_: calls.append(given))
            patch.setattr("fluxlet.train.distributed._meet", lambda *_: None)
            fl.distributed.init(*args, **options)
        return calls[0]

    return run


def test_open_mpi_5_on_one_machine_needs_no_argument(launch):
    first, second = launch(open_mpi(0, 2)), launch(open_mpi(1, 2))
    assert (first[1:], second[1:]) == ((2, 0, (0,)), (2, 1, (1,)))
    assert first[0] == second[0]
    assert first[0].startswith("127.0.0.1:")
    assert launch(open_mpi(0, 2) | {"PMIX_NAMESPACE": "prterun-node-1235@1"})[0] != first[0]


def test_open_mpi_5_on_several_machines_needs_only_the_address(launch):
    env = open_mpi(3, 4, here=2) | slurm("1(x2)", node=1)  # SLURM started mpirun's daemons.
    with pytest.raises(ValueError, match="mpirun -x JAX_COORDINATOR_ADDRESS"):
        launch(env)
    expected = ("localhost:9000", 4, 3, (1,))
    assert launch(env, "localhost:9000") == expected
    assert launch(env | {"JAX_COORDINATOR_ADDRESS": "localhost:9000"}) == expected


def test_arguments_outrank_the_launcher(launch):
    assert launch(open_mpi(1, 2), "localhost:9000", 8, 5) == ("localhost:9000", 8, 5, ())
    assert launch(slurm("2") | gpus(4), local_device_ids=[2, 3])[3] == [2, 3]
    assert launch(slurm("2") | gpus(4) | {"JAX_LOCAL_DEVICE_IDS": "2,3"})[3] is None


@pytest.mark.parametrize(
    ("env", "ids"),
    [
        ({}, None),
        (slurm("1(x4)", node=3) | gpus(8), ()),
        (slurm("4(x2),1", node=2) | gpus(4), ()),
        (slurm("4(x2),1", node=1, index=3) | gpus(4), (3,)),
        (slurm("4", index=3) | gpus(1), ()),
        (slurm("2", index=1) | gpus(2) | {"SLURM_GPUS_PER_TASK": "a100:2"}, ()),
        (slurm("2", index=1) | gpus(2) | {"SLURM_GPUS_PER_TASK": "1"}, (1,)),
        (open_mpi(1, 2, here=1) | OPEN_MPI_4, ()),
        (open_mpi(1, 2) | OPEN_MPI_4, (1,)),
    ],
)
def test_a_process_takes_its_own_gpus_and_leaves_the_rest_to_jax(env, ids, launch):
    assert launch(env) == (None, None, None, ids)


def test_idle_gpus_get_a_warning(launch):
    with pytest.warns(UserWarning, match="2 processes takes one of the 8 GPUs") as caught:
        assert launch(slurm("2", index=1) | gpus(8))[3] == (1,)
    assert caught[0].filename == __file__


def joined(env):
    """The process count, the id and the visible GPUs of a real process that calls `init()`."""
    script = (
        "import fluxlet as fl, jax; fl.distributed.init(); "
        "from jax._src.distributed import global_state as state; "
        "print(state.num_processes, state.process_id, "
        "jax.config.values['jax_cuda_visible_devices'])"
    )
    env = os.environ | env
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=env, text=True, timeout=300).split()[-3:]


def test_jax_joins_the_processes_of_open_mpi_5():
    port = {"JAX_COORDINATOR_PORT": free_address().rpartition(":")[2]}
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(joined, [open_mpi(rank, 2) | port for rank in range(2)]))
    assert results == [["2", "0", "0"], ["2", "1", "1"]]


def test_jax_hides_no_gpu_from_a_lone_slurm_task():
    """This is what `_jax_internals.EVERY_LOCAL_DEVICE` assumes."""
    assert joined(slurm("1") | {"JAX_COORDINATOR_ADDRESS": free_address()}) == ["1", "0", "all"]
