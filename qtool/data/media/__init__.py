"""What images and audio share: where the samples are, and what labels them."""
