"""What a run shows and leaves behind: its folder, W&B, progress and figures."""
