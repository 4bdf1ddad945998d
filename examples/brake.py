"""A simulated test stand behind a local socket, for docs/plant.md.

A motor drives a flywheel, and a slow brake has to hold its speed at 100 rad/s. A client sends one
line, "reset" or a brake command, and gets the next sample: speed, torque and the limited command.
"""

import csv
import socket
import socketserver
import threading
import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

SETPOINT, PERIOD, STEPS = 100, 0.02, 100  # in rad/s, in seconds, and of one trial


class Stand:
    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)

    def reset(self) -> tuple[float, float, float]:
        self.speed, self.torque = SETPOINT + self.random.uniform(-20, 20), 20.0
        return self.speed, self.torque, 0.5

    def step(self, command: float) -> tuple[float, float, float]:
        command = min(command, 0.9)  # a limiter protects the brake
        self.torque += 0.1 * (40 * command - self.torque)
        self.speed += 0.15 * (20 - self.torque) + self.random.normal(0, 0.1)
        return self.speed, self.torque, command


def controller(observation: Any) -> float:
    """The present one: proportional, and poorly damped."""
    return float(np.clip(0.5 + 0.04 * (observation[0] - SETPOINT), 0, 1))


def reward(log: Any) -> Any:
    return -abs(log["speed"] - SETPOINT) / 10


def record(path: Path, trials: int = 200) -> None:
    """Write what the stand's logger would, with a dither on the controller's command."""
    stand, now = Stand(seed=1), datetime(2025, 3, 14, 9)
    with path.open("w", newline="") as file:
        log = csv.writer(file)
        log.writerow(["time", "trial", "speed", "torque", "brake"])
        for trial in range(trials):
            sample = stand.reset()
            for _ in range(STEPS + 1):
                command = max(0, controller(sample) + stand.random.normal(0, 0.2))
                seen, sample = sample[:2], stand.step(command)
                log.writerow([now.isoformat(" ", "milliseconds"), trial, *seen, sample[2]])
                now += timedelta(seconds=PERIOD)


def serve(period: float = PERIOD) -> int:
    """Run the stand in a thread, and return its port. Each connection meets the same trials."""

    class Connection(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            stand = Stand()
            for line in self.rfile:
                if period:  # until the next sample
                    time.sleep(-time.monotonic() % period)
                sample = stand.reset() if line.strip() == b"reset" else stand.step(float(line))
                self.wfile.write(b"%f %f %f\n" % sample)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address[1]


class Brake(gym.Env):
    """The stand's client. Its `step` returns when the next sample has come."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, port: int) -> None:
        with socket.create_connection(("127.0.0.1", port), timeout=5) as connection:
            self.line = connection.makefile("rw")

    def ask(self, text: object) -> np.ndarray:
        print(text, file=self.line, flush=True)
        if not (answer := self.line.readline()):
            raise ConnectionError("the stand has closed the connection")
        return np.float32(answer.split())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.sample, self.steps = self.ask("reset"), 0
        return self.sample[:2], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        earned = reward({"speed": self.sample[0]})
        self.sample, self.steps = self.ask(action[0]), self.steps + 1
        return self.sample[:2], earned, False, self.steps == STEPS, {"sent": self.sample[2]}

    def close(self) -> None:
        self.line.close()
