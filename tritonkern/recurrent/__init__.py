"""What SSD, the delta rule and the convolution share: varlen batches, state pools, rollback logs and chunk maths.

SSD and the delta rule are both linear attention with a decay. A head's state is a matrix [values, keys]. Each token
scales it, adds the rank-one update value key^T, and reads it with a query. In SSD, x is the value, B the key and C the
query.

tma.py and nvidia.py are for NVIDIA alone.
"""
