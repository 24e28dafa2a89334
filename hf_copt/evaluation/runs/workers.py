"""The processes among which `accelerate launch` shares a run."""

from dataclasses import dataclass
from datetime import timedelta

import torch
from accelerate import PartialState
from accelerate.utils.environment import get_int_from_env

WORLD_SIZE_VARIABLES = ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"]
# One process may have hours of thinking left when another is done. The launcher ends them all if one dies.
PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Workers:
    """This process's `rank` among `count`, and the `device` on which it should load a model."""

    rank: int
    count: int
    device: str

    @classmethod
    def join(cls, device: str) -> "Workers":
        # accelerate's state is global and cannot be changed later, so a lone process leaves it alone.
        if get_int_from_env(WORLD_SIZE_VARIABLES, 1) == 1:
            return cls(0, 1, device)
        if ":" in device:
            raise ValueError(f"Every process would load the model on {device}. Leave out --device: each has its own.")
        state = PartialState(cpu=device == "cpu" or not torch.accelerator.is_available(), timeout=PATIENCE)
        return cls(state.process_index, state.num_processes, "cpu" if state.device.type == "cpu" else str(state.device))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        """Return when every process has come here."""
        if self.count > 1:
            PartialState().wait_for_everyone()
