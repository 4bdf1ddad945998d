"""`modularl-td3 bench`: how fast an environment steps, collects and trains, and with what."""
