import gymnasium as gym

from modularl_td3 import train

if __name__ == "__main__":
    train(lambda: gym.make("Hopper-v5", healthy_reward=0.5), workers=2)
