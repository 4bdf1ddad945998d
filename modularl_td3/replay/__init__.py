"""Replay buffers, and what fills them: n-step returns, priorities, hindsight and logged data."""
