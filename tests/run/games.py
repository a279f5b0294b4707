"""Episodes and lessons, for the tests of self-play and curricula."""

from rltrain import Status
from rltrain.play.episodes import EpisodeTracker
from rltrain_mocks import mock_spec, mock_steps

SPEC = mock_spec()


def finished(reward=0.0, group_reward=0.0, status=Status.TERMINATED):
    episodes = EpisodeTracker()
    last = mock_steps(SPEC, 1, [status])
    episodes.add(mock_steps(SPEC, 1))
    last.reward[:] = reward
    last.group_reward[:] = group_reward
    return episodes.add(last)


def lessons(behavior="A", count=3, **criteria):
    ending = {"completion_criteria": {"behavior": behavior, **criteria}}
    return {
        "size": {
            "curriculum": [{"name": f"L{n}", "value": n} | (ending if n + 1 < count else {}) for n in range(count)]
        }
    }
