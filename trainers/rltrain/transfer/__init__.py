"""Carries an agent over to a changed game, a wider network or another trainer."""
