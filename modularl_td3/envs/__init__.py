"""Environments that step a whole batch at once: tensor tasks, MuJoCo Warp and Gymnasium."""
