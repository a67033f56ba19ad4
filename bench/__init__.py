"""The fused op beside its rivals: `python -m bench`."""
