"""This package's TD3 beside TorchRL's, Stable-Baselines3's and SBX's, on the same work.

Each contender is a module with a function `train(job, on_chunk)`. It trains without end, and calls
`on_chunk(learn)` after every chunk that it has learned from. `learn()` does one chunk's updates.
"""
