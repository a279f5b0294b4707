"""Runs policies in environments: the sampler, episode tracking, evaluation, matches and recording."""
