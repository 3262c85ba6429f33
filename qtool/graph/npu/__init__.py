"""What Qualcomm's NPU can run, and the rewrites that bring a model into that form."""
