"""Checking users' arrays against a model, and taking batches from them."""
