"""Opens a pool of envs and plays it with idle actions."""

from rltrain import EnvContext
from rltrain.config.loading import load_config
from rltrain.envs.opening import open_envs


def pool(source, seed=0, **settings):
    config = load_config({"env_settings": settings})
    return open_envs(config, source, EnvContext(config.env_settings, seed=seed))


def play(envs, ticks):
    tick = envs.reset()
    for _ in range(ticks):
        yield tick
        tick = envs.step(
            {name: envs.specs[name].actions.idle(steps.mask[steps.endings :]) for name, steps in tick.steps.items()}
        )


def rows(ticks, name="Agent"):
    columns = (
        (each.observations[0][:, 0], each.reward, each.status) for tick in ticks if (each := tick.steps.get(name))
    )
    return [row for each in columns for row in zip(*(column.tolist() for column in each), strict=True)]
