"""Finds NVIDIA's tools in their wheels, so that no system toolkit has a say in the result."""

import functools
import importlib.metadata

WHEELS = {"ptxas": ("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"), "nvdisasm": ("nvidia-cuda-nvdisasm",)}


@functools.cache
def wheel_tool(name):
    """The tool's path, or None."""
    wheels = (wheel for package in WHEELS[name] for wheel in importlib.metadata.distributions(name=package))
    return next((file.locate() for wheel in wheels for file in wheel.files or () if file.name == name), None)
