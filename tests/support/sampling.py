"""Compares two samples of actions."""

import numpy as np

DRAWS = 6000


def repeated(obs):
    if isinstance(obs, dict):
        return {key: repeated(x) for key, x in obs.items()}
    return np.repeat(np.asarray(obs)[None], DRAWS, 0)


def assert_same_distribution(ours, theirs):
    """By Kolmogorov and Smirnov's distance, for each element and for their sum, which shows a dependence."""
    ours, theirs = (np.asarray(it, np.float64).reshape(DRAWS, -1) for it in (ours, theirs))
    assert ours.shape == theirs.shape
    assert theirs.std(0).max() > 0.05
    columns = (np.sort(np.column_stack([it, it.sum(1)]).round(4), 0).T for it in (ours, theirs))
    for a, b in zip(*columns, strict=True):
        points = np.concatenate([a, b]) + 2e-4
        # Two samples of one distribution are further apart once in 7,000 times.
        assert np.abs(np.searchsorted(a, points) - np.searchsorted(b, points)).max() < 0.04 * DRAWS


def assert_samples_like(policy, obs, theirs, **keywords):
    ours = policy.predict(repeated(obs), deterministic=False, rng=0, **keywords)[0]
    assert_same_distribution(ours, theirs)
    return ours
