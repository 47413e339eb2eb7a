"""The gated delta rule, as one step or as unrolled chunks, becomes GatedDeltaNet.

    S = exp(g) * S;   S += k (beta * (v - S^T k))^T;   out = S^T q        for each token and head

`region.py` guesses which nodes compute it. `proof.py` tests that guess in exact arithmetic, and
`fuse.py` builds the node.
"""
