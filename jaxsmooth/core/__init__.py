"""One curve's work, compiled and mapped over a batch.

Every leaf of a batched problem has the batch's leading axes. An axis has length 1 where the curves
share the leaf, except in `status`, which has the batch's full shape.
"""
