"""Sizes that kernels and the host's bookkeeping agree on."""

PAGE_TOKENS = 64

MAX_NODES = 64
"""Rows in one verify round, the anchor included: a node's ancestors are the bits of one int64."""

NOT_FINITE = -1
NOTHING_ALLOWED = -2
"""What the sampler draws in place of a token when the logits are broken, or every token is ruled out."""
