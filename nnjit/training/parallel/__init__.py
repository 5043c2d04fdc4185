"""`fit` on a group: every rank has all the data and the whole model, and computes its shard of each batch."""
