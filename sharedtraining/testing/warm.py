"""Imported once by a server that forks workers, so that each starts with torch loaded and its kernels ready."""

import torch

from sharedtraining.training.preload import load_kernels

torch.set_num_threads(1)
load_kernels()
