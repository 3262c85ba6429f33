"""Audio clips, as waveforms or as spectrograms."""
