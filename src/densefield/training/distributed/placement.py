"""Which of how many ranks this process is."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Placement:
    """`local_rank` counts within a machine. Ranks that we start ourselves meet through `meeting_file`."""

    launcher: Literal["densefield", "torchrun", "srun"]
    rank: int
    count: int
    local_rank: int
    on_one_machine: bool
    meeting_file: Path | None = None


def outside_placement() -> Placement | None:
    """None unless torchrun or srun started this process as one of several."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if _number("WORLD_SIZE") == 1:
            return None
        return Placement(
            launcher="torchrun",
            rank=_number("RANK"),
            count=_number("WORLD_SIZE"),
            local_rank=_number("LOCAL_RANK"),
            on_one_machine=_number("LOCAL_WORLD_SIZE") == _number("WORLD_SIZE"),
        )
    # A batch script has SLURM_NTASKS too, and would wait for tasks that nobody started. Only srun's have a step.
    # The shell of `srun --pty` has one, but what is typed there runs once.
    has_terminal = any(os.isatty(descriptor) for descriptor in (0, 1, 2))
    is_interactive = "SLURM_PTY_PORT" in os.environ and has_terminal
    if "SLURM_STEP_NUM_TASKS" not in os.environ or _number("SLURM_STEP_NUM_TASKS") == 1 or is_interactive:
        return None
    return Placement(
        launcher="srun",
        rank=_number("SLURM_PROCID"),
        count=_number("SLURM_STEP_NUM_TASKS"),
        local_rank=_number("SLURM_LOCALID"),
        on_one_machine=_number("SLURM_STEP_NUM_NODES") == 1,
    )


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    if not value.isdecimal():
        raise ValueError(
            f"This process seems to be one of several, but {variable} is {value or 'not set'}; expected a whole "
            "number. Start it with torchrun or srun, or clear their variables to train alone."
        )
    return int(value)
