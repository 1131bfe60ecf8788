"""Where a model runs."""

import torch


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device asked for or, with none, a CUDA GPU if there is one and else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    known = ["cpu"]
    if accelerator is not None:
        known += [
            accelerator.type,
            *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count())),
        ]
    if str(name).lower() not in known:
        raise ValueError(f"There is no device {str(name)!r} here; choose from {', '.join(known)}.")
    return torch.device(str(name).lower())
