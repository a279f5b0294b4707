"""Policies against environments: the sampler, episodes, evaluation and recording."""
