"""Components by name. Packages add others through the entry points `itm.matchers` and `itm.losses`."""

from collections.abc import Iterable, Mapping
from importlib.metadata import entry_points

from itm.errors import ItmError
from itm.match.losses import Hinge, InfoNce, Loss
from itm.match.matcher import PairScorer
from itm.match.miners import MINERS, Miner
from itm.match.models.dmrsn import Dmrsn
from itm.match.models.rcar import Rcar
from itm.match.models.saf import Saf
from itm.match.models.scan import Scan
from itm.match.models.sgr import Sgr
from itm.match.models.vse import Vse

LOSSES: dict[str, type[Loss]] = {"hinge": Hinge, "infonce": InfoNce}
MATCHERS: dict[str, type[PairScorer]] = {"dmrsn": Dmrsn, "sgr": Sgr, "saf": Saf, "scan": Scan, "rcar": Rcar, "vse": Vse}
ENSEMBLES = {"sgraf": ("sgr", "saf")}  # The members are trained separately, and the score is their mean.


def get_member_names(model_name: str) -> tuple[str, ...]:
    return ENSEMBLES.get(model_name, (model_name,))


def get_scorer_class(name: str) -> type[PairScorer]:
    return _get_class(name, "model", MATCHERS, "itm.matchers", ENSEMBLES)


def get_loss_class(name: str) -> type[Loss]:
    return _get_class(name, "loss", LOSSES, "itm.losses")


def get_miner_class(name: str) -> type[Miner]:
    if name not in MINERS:
        raise ItmError(f"Unknown miner {name!r}. Choose from {', '.join(MINERS)}.")
    return MINERS[name]


def _get_class[T](name: str, noun: str, built_in: Mapping[str, T], group: str, other_names: Iterable[str] = ()) -> T:
    if name in built_in:
        return built_in[name]
    plugins = entry_points(group=group)
    if name not in plugins.names:
        choices = ", ".join([*built_in, *other_names, *plugins.names])
        raise ItmError(f"Unknown {noun} {name!r}. Choose from {choices}, or install the package that adds it.")
    plugin: T = plugins[name].load()
    return plugin
