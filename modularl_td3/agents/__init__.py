"""An agent with ModulaRL's interface, for people who own their environment loop."""

from modularl_td3.agents.td3 import TD3

__all__ = ["TD3"]
