"""mlx-vlm's drafters, which read the target's hidden states: MTP, EAGLE-3 and DFlash."""
