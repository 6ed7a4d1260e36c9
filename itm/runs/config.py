"""The configuration of a run, as `run.json` stores it: one section per component, and the model that it builds."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from itm.config import Overrides, build_settings, check_keys, to_json_dict
from itm.match import InputSpec, Loss, Matcher, PairScorer, get_loss_class, get_scorer_class
from itm.match.composition import ComposableScorer, ComposedMatcher
from itm.match.encoders.base import Encoder, Probability
from itm.match.encoders.towers import Towers
from itm.match.losses import PositiveFloat
from itm.match.miners import Miner
from itm.match.registry import get_miner_class
from itm.match.score.factory import TermWeights, build_weighted_sum
from itm.match.score.weighted_sum import WeightedSum
from itm.store import Extractor, Location

FORMAT = 4
ADAPTERS = "adapters"  # The model name of a run that has no pair scorer.

NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PluginGroup = Literal["itm.matchers", "itm.losses", "itm.detectors", "itm.text_encoders"]


@dataclass(frozen=True)
class TrainSettings:
    """The batches, the optimizer and the schedule. The defaults are those of the papers."""

    text: Literal["bert", "bigru"] = "bert"  # "bert" reads the store's token states, whichever encoder made them.
    epochs: Annotated[int, Field(gt=0)] = 30
    batch_size: int = 128  # In captions.
    captions_together: Annotated[int, Field(gt=0)] = 1  # The captions of one image that share a batch.
    drop_regions: Probability = 0.0  # The fraction of each image's regions that a step drops.
    learning_rate: PositiveFloat = 2e-4
    lr_warmup_epochs: NonNegativeFloat = 0.0  # The learning rate rises linearly for this long.
    decay_every: NonNegativeFloat = 15  # The epochs between tenfold decays. 0 selects a cosine decay.
    weight_decay: NonNegativeFloat = 0.0
    clip: PositiveFloat = 2.0  # The maximum norm of the gradient.
    text_finetune_layers: Annotated[int, Field(ge=0)] = 0  # The text encoder's last layers that are trained too.
    text_finetune_learning_rate: PositiveFloat = 2e-5
    image_finetune_layers: Annotated[int, Field(ge=0)] = 0  # The same for the vision transformer.
    image_finetune_learning_rate: PositiveFloat = 2e-5

    def __post_init__(self) -> None:
        if self.batch_size < (minimum := 2 * self.captions_together):
            raise ValueError(f"batch_size must be at least {minimum} to contain two images, got {self.batch_size}")

    @property
    def finetuned_layer_counts(self) -> dict[str, int]:
        """The number of trained layers by modality, without the modalities that are frozen."""
        counts = {"image": self.image_finetune_layers, "text": self.text_finetune_layers}
        return {modality: count for modality, count in counts.items() if count}

    def to_effective_dict(self) -> dict[str, Any]:
        """Return the fields, without the learning rate of a frozen backbone."""
        unused_keys = {f"{x}_finetune_learning_rate" for x in ("image", "text") if x not in self.finetuned_layer_counts}
        return {key: value for key, value in asdict(self).items() if key not in unused_keys}


@dataclass(frozen=True)
class Component:
    """A class, chosen by name, and the fields of its settings. They stay readable if its package is not installed."""

    name: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class MemberConfig:
    """One model of a run. An ensemble has several."""

    name: Annotated[str, StringConstraints(pattern=r"^[\w-]+$")]  # The name of its scorer and of its directory.
    encoder: Component | None = None  # "paper" or "towers". None if the scorer is a `Matcher` on the stored features.
    scorer: dict[str, Any] | None = None  # None if a dual encoder's terms are the full score.
    terms: TermWeights | None = None  # None if the scorer is the only term.
    loss: Component | None = None
    miner: Component | None = None
    training: TrainSettings | None = None

    def get_sections(self) -> dict[str, dict[str, Any]]:
        """Return the settings of each component, by the section name that a dotted key starts with."""
        sections = {
            "encoder": self.encoder and self.encoder.settings,
            "scorer": self.scorer,
            "training": self.training and self.training.to_effective_dict(),
            "loss": self.loss and self.loss.settings,
            "miner": self.miner and self.miner.settings,
            "terms": self.terms and asdict(self.terms),
        }
        return {name: settings for name, settings in sections.items() if settings}

    def to_flat_dict(self) -> dict[str, Any]:
        """Return all settings by their `--set` keys. A key is dotted if an earlier section has another value for it."""
        flat: dict[str, Any] = {key: choice.name for key in ("loss", "miner") if (choice := getattr(self, key))}
        if self.encoder and not self.terms:
            flat["towers"] = self.encoder.name == "towers"
        for section, settings in self.get_sections().items():
            for key, value in settings.items():
                flat[key if flat.get(key, value) == value else f"{section}.{key}"] = value
        return flat

    def get_weight_overrides(self) -> dict[str, float]:
        return self.terms.get_overrides() if self.terms else {}

    def wants_boxes(self) -> bool:
        scorer_class = None if self.scorer is None else get_scorer_class(self.name)
        return scorer_class is not None and scorer_class.wants_boxes(
            build_settings(scorer_class.Settings, self.scorer or {})
        )

    def build_model(self, inputs: InputSpec, stored_keys: Collection[str] | None = None) -> WeightedSum:
        """Build the untrained model. With a checkpoint's `stored_keys`, build only the terms that it contains."""
        if self.scorer is None:
            return build_weighted_sum(inputs.pooled_width, stored_keys=stored_keys)
        if self.terms:
            return build_weighted_sum(
                inputs.pooled_width, lambda: self._build_encoder(inputs), lambda: self._build_head(inputs), stored_keys
            )
        if self.encoder:
            return WeightedSum.from_matcher(ComposedMatcher(self._build_encoder(inputs), self._build_scorer(inputs)))
        matcher = self._build_scorer(inputs)
        assert isinstance(matcher, Matcher)
        return WeightedSum.from_matcher(matcher)

    def _build_encoder(self, inputs: InputSpec) -> Any:
        assert self.encoder is not None
        encoder_class = get_encoder_class(self.encoder.name, get_scorer_class(self.name))
        settings = _build_stored_settings(encoder_class.Settings, self.encoder.settings)
        return encoder_class(settings, replace(inputs, boxes=inputs.boxes and self.wants_boxes()))

    def _build_scorer(self, inputs: InputSpec) -> PairScorer:
        scorer_class = get_scorer_class(self.name)
        return scorer_class(_build_stored_settings(scorer_class.Settings, self.scorer or {}), inputs)

    def _build_head(self, inputs: InputSpec) -> PairScorer:
        assert self.encoder is not None
        embed_dim = self.encoder.settings["width"]
        return self._build_scorer(InputSpec(inputs.regions, embed_dim, inputs.boxes, token_width=embed_dim))

    def build_loss(self, *overrides: Overrides) -> Loss:
        assert self.loss is not None
        loss_class = get_loss_class(self.loss.name)
        return loss_class(build_settings(loss_class.Settings, self.loss.settings, *overrides))

    def build_miner(self) -> Miner:
        assert self.miner is not None
        return build_settings(get_miner_class(self.miner.name), self.miner.settings)


@dataclass(frozen=True)
class PluginRecord:
    """The identity of the code behind one entry point. It contains no path."""

    group: PluginGroup
    name: str
    distribution: str
    version: str
    source_hash: str


@dataclass(frozen=True)
class RunConfig:
    """Everything that is needed to build a run's model, and to encode a new image or text for it."""

    model: str
    recipe: str  # "paper", "fast", "tuned", or "imported" for another project's checkpoint.
    members: list[MemberConfig]
    inputs: InputSpec
    images: Extractor
    text: Extractor | None  # None for the BiGRU, whose words are in `vocabulary.json`.
    seed: int | None = None
    init: str | None = None  # A hash of the initial weights.
    data: str | None = None  # A hash of the images and captions of training and validation.
    precision: str = "auto"
    store: Location | None = field(default=None, compare=False)
    store_id: str | None = field(default=None, compare=False)
    parent: str | None = field(default=None, compare=False)  # The name of the run that it was initialized from.
    # The settings that differ from the recipe. None for a run of format 1, which did not record them.
    departures: dict[str, Any] | None = field(default_factory=dict, compare=False)
    # A plug-in has several records if it changed before training was resumed.
    plugins: list[PluginRecord] = field(default_factory=list, compare=False)
    format: int = FORMAT

    @property
    def finetuned_layer_counts(self) -> dict[str, int]:
        """The number of trained layers by modality. A run that has any has one member."""
        return training.finetuned_layer_counts if (training := self.members[0].training) else {}

    def find_parent_member(self, name: str) -> MemberConfig | None:
        """Return the member that initializes a child's member `name`. Adapters match any member."""
        return next((member for member in self.members if name == member.name or ADAPTERS in (name, self.model)), None)


def get_encoder_class(name: str, scorer_class: type[PairScorer]) -> type[Encoder]:
    return scorer_class.paper_encoder if name == "paper" and issubclass(scorer_class, ComposableScorer) else Towers


def resolve_section(settings_class: type, inputs: InputSpec, *layers: Overrides) -> dict[str, Any]:
    """Validate the settings in `layers`, of which later ones win, and return those that affect a model on `inputs`."""
    settings: Any = build_settings(settings_class, *layers)
    unused_keys = settings.find_unused_keys(inputs) if hasattr(settings, "find_unused_keys") else ()
    return {key: value for key, value in to_json_dict(settings).items() if key not in unused_keys}


def resolve_architecture(
    name: str, encoder_name: str, is_head: bool, inputs: InputSpec, layers: list[Overrides]
) -> tuple[Component | None, dict[str, Any]]:
    """Return the encoder and scorer sections of the model `name`, from `layers` of flat and dotted keys."""
    scorer_class = get_scorer_class(name)
    is_composable = issubclass(scorer_class, ComposableScorer)
    encoder_layers, scorer_layers = (select_section(layers, section) for section in ("encoder", "scorer"))
    scorer_settings: Any = build_settings(scorer_class.Settings, *scorer_layers)
    encoder = None
    if is_composable or is_head:
        defaults = to_json_dict(scorer_settings) if is_composable else {}  # The scorer knows its published sizes.
        settings_class = get_encoder_class(encoder_name, scorer_class).Settings
        encoder_inputs = replace(inputs, boxes=inputs.boxes and scorer_class.wants_boxes(scorer_settings))
        encoder = Component(encoder_name, resolve_section(settings_class, encoder_inputs, defaults, *encoder_layers))
        if is_composable:
            scorer_layers.append({"width": encoder.settings["width"]})
    if encoder and is_head:  # A weighted sum has its own retrieval embeddings, and gives a head no word ids.
        del encoder.settings["shortlists"]
        inputs = replace(inputs, vocabulary=0)
    return encoder, resolve_section(scorer_class.Settings, inputs, *scorer_layers)


def select_section(layers: list[Overrides], section: str) -> list[Overrides]:
    """Return `layers` with the dotted keys of `section` made flat. Within a layer, they win over the flat keys."""
    prefix = f"{section}."
    return [
        {**layer, **{key.removeprefix(prefix): x for key, x in layer.items() if key.startswith(prefix)}}
        for layer in layers
    ]


def _build_stored_settings(settings_class: type, values: Overrides) -> Any:
    check_keys(values, settings_class)
    return build_settings(settings_class, values)
