"""The files that a page expects its reader to have already."""

from pathlib import Path

import h5py
import numpy as np

from tests.launch.logs import write_log


def pendulum_log():
    write_log(Path("log.npz"))


def d4rl_log(name, env):
    write_log(Path("arrays.npz"), env)
    with np.load("arrays.npz") as arrays, h5py.File(name, "w") as file:
        file.update(arrays)


def hopper_log():
    d4rl_log("hopper.hdf5", "Hopper-v5")


def cheetah_log():
    d4rl_log("halfcheetah-medium.hdf5", "HalfCheetah-v5")


def rig_table():
    Path("rig.csv").write_text(
        "run,angle,speed,torque,r\n1,0.1,0,1,-1\n1,0.2,1,0,-2\n1,0.3,1,0,0\n"
    )


def stable_baselines_model():
    from stable_baselines3 import TD3

    TD3("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [8]}).save(
        "model.zip"
    )


BELONGINGS = {
    "export": [stable_baselines_model],
    "logged-data": [cheetah_log, rig_table],
    "offline": [pendulum_log, hopper_log],
    "warm-start": [hopper_log],
}
