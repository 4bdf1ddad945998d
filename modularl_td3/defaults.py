"""The defaults of an update, which learners and recipes share. Importing this needs no PyTorch."""

LR = 3e-4
BETAS = (0.9, 0.999)
EPSILON = 1e-8
TAU = 0.005
POLICY_DELAY = 2
BATCH_SIZE = 256
