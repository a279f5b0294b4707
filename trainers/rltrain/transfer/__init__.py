"""Transfers a trained agent to a changed game, a wider network or another trainer."""
