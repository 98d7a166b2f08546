"""Trains on Fashion-MNIST in several processes, and resumes if it is run again.

On this machine:         python examples/distributed.py --processes 2
On each of two machines: python examples/distributed.py --processes 2 --rank 0|1 --address HOST:PORT
Under SLURM or Open MPI: srun python examples/distributed.py
"""

import argparse
import socket
import subprocess
import sys

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--processes", type=int, help="how many there are")
parser.add_argument("--rank", type=int, help="which this is; without it, all are started here")
parser.add_argument("--address", help="where rank 0 listens")
parser.add_argument("--shard", choices=("data", "params"), default="data")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--checkpoint", default="fashion.safetensors")
parser.add_argument("--data", help="a folder with the data set's four files")
options = parser.parse_args()


def launch():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--address", address, "--rank"]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(options.processes)]
    return int(any([process.wait() for process in processes]))  # noqa: C419 (waits for all)


def conv(before, after):
    convolution = nn.Conv((3, 3), before, after, padding="same", bias=False)
    return nn.Chain(convolution, nn.BatchNorm(after, ops.relu), nn.MaxPool((2, 2)))


def loss(model, images, labels):
    logits = model(images)
    return losses.cross_entropy(logits, labels), {"accuracy": losses.accuracy(logits, labels)}


def train():
    fl.distributed.init(options.address, options.processes, options.rank)
    fl.seed(0)
    model = nn.Chain(conv(1, 16), conv(16, 32), nn.flatten, nn.Dense(32 * 7 * 7, 10))
    training, test = data.fashion_mnist(options.data)
    loader = data.DataLoader(training, batch_size=200, shuffle=True)  # Over all the processes.
    rule = optim.AdamW(optim.schedules.one_cycle(5e-3, options.epochs * len(loader)))
    trainer = fl.Trainer(model, loss, rule, devices="all", shard=options.shard)
    trainer.fit(loader, options.epochs, checkpoint=options.checkpoint, checkpoint_every=100)
    accuracy = trainer.evaluate(data.DataLoader(test, batch_size=200))["accuracy"]
    if trainer.is_main:
        print(f"test accuracy {accuracy:.2%}")


if options.processes and options.rank is None:
    sys.exit(launch())
train()
