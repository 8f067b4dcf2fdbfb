"""What `torch.amp.GradScaler` does to gradients."""

from collections.abc import Sequence

import torch

from torchlower.frontends.pytorch.rules.registry import aten, decomposition


@decomposition(aten._amp_foreach_non_finite_check_and_unscale)
def check_and_unscale(
    gradients: Sequence[torch.Tensor], found: torch.Tensor, inverse_scale: torch.Tensor
) -> tuple[list[torch.Tensor], torch.Tensor]:
    for gradient in gradients:
        found = torch.where(gradient.isfinite().all(), found, 1.0)
    return [gradient * inverse_scale.reshape(()) for gradient in gradients], found
