"""Losses, for when a name such as "huber" is not enough. To write your own, see `nnjit.loss`."""

from nnjit.nn.losses import MAE, MSE, BinaryCrossEntropy, CrossEntropy, Huber, Loss, MeanBias

__all__ = ["MAE", "MSE", "BinaryCrossEntropy", "CrossEntropy", "Huber", "Loss", "MeanBias"]
