"""A run in which one process sends itself SIGTERM at step 7: `checkpoint [address rank]`."""

import signal
import sys

import fluxlet as fl
from fluxlet import optim
from tests.train.toys import mean_trainer, shuffled

checkpoint, *cluster = sys.argv[1:]
if cluster:
    fl.distributed.init(cluster[0], 2, int(cluster[1]), heartbeat_timeout_seconds=300)


class Terminate(fl.callbacks.Callback):
    def on_step(self, trainer, metrics):
        if trainer.steps == 7 and cluster[1:] != ["0"]:
            signal.raise_signal(signal.SIGTERM)

    def on_end(self, trainer):
        print(trainer.steps)


trainer = mean_trainer(optim.Descent(1), devices="all" if cluster else None)
trainer.fit(shuffled(), 3, callbacks=[Terminate()], checkpoint=checkpoint, progress=False)
