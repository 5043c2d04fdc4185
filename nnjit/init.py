"""Initializers. A number, an array, a name such as "he_normal", or a function `(shape, random) -> array` also works."""

from nnjit.nn.init import Constant, GlorotNormal, GlorotUniform, HeNormal, HeUniform, Normal, Uniform

__all__ = ["Constant", "GlorotNormal", "GlorotUniform", "HeNormal", "HeUniform", "Normal", "Uniform"]
