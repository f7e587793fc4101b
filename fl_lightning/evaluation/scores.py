from fl_lightning._base.scores import *  # noqa: F403
