"""Action chunks from pixels: from the last two frames of PushT, predict the next 16 actions.

    python -m tools.examples.pusht pusht.zarr.zip

It takes a zarr folder or zip with `data/img` and `data/action`. PushT is a task of Florence et al.
(2021), and Diffusion Policy (Chi et al., 2023) publishes demonstrations of it in this layout.
The training loop is that of `action_chunks.py`.
"""

import torch
from torch import nn

from diskreplay import Batch
from tools.examples import action_chunks

KEYPOINTS = 32


class Policy(nn.Module):
    """Finds keypoints in the frames, and predicts a chunk from where they are."""

    def __init__(self, item: Batch) -> None:
        super().__init__()
        steps, _, _, colours = item["obs"]["img"].shape
        self.heatmaps = nn.Sequential(
            nn.Conv2d(steps * colours, 16, 4, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, KEYPOINTS, 3, padding=1),
            nn.GroupNorm(KEYPOINTS, KEYPOINTS),
        )
        keypoints = torch.empty(KEYPOINTS, 2)
        self.head = action_chunks.network({"obs": keypoints, "action": item["action"]})

    def forward(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
        frames = obs["img"].movedim(4, 2).flatten(1, 2) / 255  # [B, steps * colours, H, W]
        heatmaps = self.heatmaps(frames)
        grid = torch.cartesian_prod(*(torch.linspace(-2, 2, side) for side in heatmaps.shape[2:]))
        return self.head(heatmaps.flatten(2).softmax(2) @ grid)


def main(arguments: list[str] | None = None) -> None:
    with action_chunks.imported(arguments, __doc__, epochs=3) as (buffer, options):
        windows = buffer.windows(action_chunks.OFFSETS, keys=["obs/img", "action"])
        action_chunks.train(windows, Policy, ["action"], options.epochs, options.seed)


if __name__ == "__main__":
    main()
