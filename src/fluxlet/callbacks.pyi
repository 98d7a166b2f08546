from fluxlet.train.callbacks import *  # noqa: F403
