"""The private names of TorchRL and TensorDict that we rely on."""

CACHES = {"_cache"}  # what losses and envs work out from their other attributes
ENTRIES = ("_tensordict",)  # the dict of a TensorDict's entries
