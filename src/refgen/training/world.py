"""This process's place among those that train one model."""

import os


def is_follower() -> bool:
    """Whether srun or torchrun started this process as a rank other than the first."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0"
