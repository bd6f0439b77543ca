"""Layers that run inside the CPU kernels, and what generation keeps for their backward."""
