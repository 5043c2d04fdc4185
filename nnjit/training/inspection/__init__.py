"""How a model describes itself: its summary, its kernels, its profile, its drawing and its learning curves."""
