"""A source for trainers that learn from demos alone. It starts no environment."""

from rltrain.config.settings import Config
from rltrain.demos.recording import widest_spec
from rltrain.errors import UserError
from rltrain.run.collector import Orders, Report
from rltrain.run.roster import Roster


class DemosOnly:
    def __init__(self, config: Config, roster: Roster) -> None:
        self._specs = {}
        for name, behavior in config.behaviors.items() or [(None, config.default_settings)]:
            if not (behavior and behavior.demo_paths):
                raise UserError("A trainer that needs no environment takes its sensors from a demo_path. Add one.")
            recordings = roster.recordings[getattr(behavior.hyperparameters, "demo_path", behavior.demo_paths[0])]
            self._specs[name or recordings[0].behavior] = widest_spec(recordings)

    def collect(self, orders: Orders) -> Report:
        return Report(
            newcomers={name: (spec, [0]) for name, spec in self._specs.items() if name not in orders.assignments}
        )

    def close(self) -> None:
        pass
