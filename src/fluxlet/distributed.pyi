from fluxlet.train.distributed import *  # noqa: F403
