"""The recipe's `data` section, and the loaders that it describes."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ..pipelines import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    CenterCrop,
    ImageLoader,
    MultiScaleCrop,
    PadCrop,
    PersonCrop,
    RandomResizedCrop,
    ScaledCrop,
    ShortSideJitter,
    VideoLoader,
)
from ..pipelines.augment import (
    AutoAugment,
    ColorJitter,
    Lighting,
    RandAugment,
    RandomErasing,
    TrivialAugment,
)
from ..pipelines.cache.budget import GPU_SHARE
from ..pipelines.loader import BackendName, Loader
from ..pipelines.sources.base import Source
from .clock import Period
from .dense import LOADER_OF_CROP
from .distributed import World
from .errors import RunError
from .section import Location, Section
from .video import VideoConfig

Size = PositiveInt | tuple[PositiveInt, PositiveInt]
Crop = Annotated[
    RandomResizedCrop
    | PadCrop
    | CenterCrop
    | PersonCrop
    | ScaledCrop
    | MultiScaleCrop
    | ShortSideJitter,
    Field(discriminator="kind"),
]
Policy = Annotated[
    RandAugment | TrivialAugment | AutoAugment | ColorJitter | Lighting | RandomErasing,
    Field(discriminator="kind"),
]


class Labels(NamedTuple):
    """What the network's outputs stand for. `names` is None where labels are bare numbers."""

    num_classes: int | None = None
    names: list[str] | None = None


class Stage(Section):
    """One stage of progressive resizing."""

    size: Size
    until: Period


class DataConfig(Section):
    train: Location | None = None
    val: Location | None = None
    batch_size: PositiveInt = 256
    val_batch_size: PositiveInt | None = None
    size: Size = 224
    val_size: Size | None = None
    video: VideoConfig | None = None
    stages: tuple[Stage, ...] = ()
    crop: Crop = RandomResizedCrop()
    val_crop: CenterCrop = CenterCrop()
    flip: bool = True
    augment: tuple[Policy, ...] = ()
    repeats: PositiveInt = 1
    balanced: bool = False
    skip_bad: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[PositiveFloat, ...] = IMAGENET_STD
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    workers: NonNegativeInt | None = None
    backend: BackendName = "auto"
    cache: Literal["auto"] | bool = "auto"
    device_cache_fraction: Annotated[float, Field(ge=0, le=1)] = GPU_SHARE

    def source(self, split: Literal["train", "val"]) -> str:
        if (source := getattr(self, split)) is None:
            raise RunError(f"data.{split} is not set; add data.{split}=PATH to the command")
        return source

    def train_loader(
        self,
        world: World,
        labels: Labels,
        seed: int,
        size: Size | None = None,
        source: Source | None = None,
        **options: Any,
    ) -> Loader:
        if self.batch_size % world.size:
            raise RunError(
                f"data.batch_size: {self.batch_size} does not divide among {world.size} ranks"
            )
        return self._loader(
            source or self.source("train"),
            world,
            labels,
            train=True,
            batch_size=self.batch_size // world.size,
            size=size or self.size,
            crop=self.crop,
            flip=self.flip,
            augment=self.augment,
            repeats=self.repeats,
            balanced=self.balanced,
            seed=seed,
            fraction=self.fraction,
            drop_last=True,
            **options,
        )

    def eval_loader(
        self, source: str, world: World, labels: Labels, labelled: bool = True
    ) -> Loader:
        """Yields (inputs, targets, indices), with each sample once over all ranks."""
        return self._loader(
            source,
            world,
            labels,
            train=False,
            batch_size=max(1, (self.val_batch_size or self.batch_size) // world.size),
            size=self.val_size or self.size,
            crop=self._eval_crop(),
            return_index=True,
            labelled=labelled,
        )

    def get_training_sizes(self) -> dict[Size, str]:
        """Map each crop size of training to the recipe key that sets it."""
        return {stage.size: "data.stages" for stage in self.stages} | {self.size: "data.size"}

    def example_inputs(self, batch_size: int, size: Size | None = None) -> torch.Tensor:
        """A batch to trace and to count MACs. By default it has the size of evaluation."""
        size = size or self.val_size or self.size
        leading = (self.video.channels, self.video.frames) if self.video else (3,)
        return torch.zeros(batch_size, *leading, *((size, size) if isinstance(size, int) else size))

    def preprocessing(self) -> dict[str, Any]:
        """What a program without Headrace must do to a sample to feed an exported network."""
        return {
            "input_shape": list(self.example_inputs(1).shape[1:]),
            "channels": "flow" if self.video and self.video.modality == "flow" else "RGB",
            **({"video": self.video.model_dump(mode="json")} if self.video else {}),
            **self._geometry(),
            "interpolation": self.interpolation,
            "scale": 1 / 255,
            "mean": self.mean,
            "std": self.std,
        }

    def _eval_crop(self) -> CenterCrop | PersonCrop | None:
        if isinstance(self.crop, ScaledCrop):
            return None  # Whole images.
        return self.crop if isinstance(self.crop, PersonCrop) else self.val_crop

    def _geometry(self) -> dict[str, Any]:
        match crop := self._eval_crop():
            case CenterCrop():
                return {"crop_fraction": crop.fraction, "antialias": True}
            case PersonCrop():
                return {"box_margin": crop.margin, "antialias": False}
        return {"resize": "fit within input_shape", "antialias": True}

    def _loader(self, source: Any, world: World, labels: Labels, **options: Any) -> Loader:
        if self.video:
            options |= self.video.loader_options(options["train"], options.get("labelled", True))
        return LOADER_OF_CROP.get(self.crop.kind, VideoLoader if self.video else ImageLoader)(
            source,
            backend=self.backend,
            workers=self.workers,
            cache=self.cache,
            device_cache_fraction=self.device_cache_fraction,
            skip_bad=self.skip_bad,
            interpolation=self.interpolation,
            mean=self.mean,
            std=self.std,
            classes=labels.names,
            num_classes=labels.num_classes,
            device=world.device,
            rank=world.rank,
            world_size=world.size,
            **options,
        )
