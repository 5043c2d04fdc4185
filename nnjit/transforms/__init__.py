"""Graph transformations that do not depend on a device: differentiation and decomposition."""
