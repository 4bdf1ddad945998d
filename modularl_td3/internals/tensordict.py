"""The private names of TensorDict that we rely on."""

# Where the kinds of TensorDict keep their entries.
CONTENTS = frozenset({"_tensordict", "tensordicts"})
