"""What the stages do. These functions run in workers: the command's own process never touches CUDA or PyTorch."""
