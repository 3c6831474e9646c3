"""The network factory: a timm model, split into frozen and trainable layers."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import timm
import torch
import torchvision
from timm.data import IMAGENET_INCEPTION_MEAN, IMAGENET_INCEPTION_STD
from timm.models import load_state_dict
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fundusflow.config.training import BackboneConfig
from fundusflow.core.errors import UserError, format_suggestion
from fundusflow.models.metadata import FloorGridBackbone, Normalisation

# timm's architectures share attributes, such as `pretrained_cfg`, but no base class.
TimmModel = Any

MAX_CLASSIFIER_STD = 0.1  # of its initial weights; most families start at 0.02
RETFOUND_ARCHITECTURE = "vit_small_patch14_reg4_dinov2"
RETFOUND_INPUT_SIZE = 392
RETFOUND_NORMALISATION = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}


class InputNormalisation(nn.Module):
    """Scales 8-bit (N, H, W, 3) pixels to the (N, 3, H, W) input that the weights expect."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std), persistent=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)


class TrainableNetwork(nn.Module):
    """What the training loop fits: `trainable_layers` maps a prepared batch to logits."""

    trainable_layers: nn.Module
    model: TimmModel  # the module whose state is saved


class ImageNetwork(TrainableNetwork):
    """`trainable_layers(frozen_layers(pixels))`. Both are views of the timm `model`."""

    def __init__(self, model: TimmModel, frozen_stages: int) -> None:
        super().__init__()
        self.model = model
        frozen_layers, trainable_layers = _split_layers(model, frozen_stages)
        normalisation = InputNormalisation(
            model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
        )
        self.frozen_layers = nn.Sequential(normalisation, *frozen_layers)
        self.trainable_layers = nn.Sequential(*trainable_layers)
        self.frozen_layers.requires_grad_(False)
        self.has_frozen_stages = frozen_stages > 0
        self.is_channels_first = getattr(model, "output_fmt", "NCHW") != "NHWC"
        self.eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.trainable_layers(self.frozen_layers(pixels))
        return output

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.frozen_layers.eval()  # no drop path or batch statistics in frozen stages
        return self


class GoogLeNet(nn.Module):
    """torchvision's GoogLeNet, which timm lacks, with the parts of timm's interface that we use.

    It is randomly initialised, has no auxiliary heads, and pools an image of any size.
    """

    def __init__(self, class_count: int) -> None:
        super().__init__()
        model = torchvision.models.GoogLeNet(class_count, aux_logits=False, init_weights=False)
        self.features = nn.Sequential(*list(model.children())[:-3])
        self.head = nn.Sequential(model.avgpool, nn.Flatten(), model.dropout, model.fc)
        self.pretrained_cfg = {"mean": IMAGENET_INCEPTION_MEAN, "std": IMAGENET_INCEPTION_STD}
        self.feature_info = [{"module": "features.3", "reduction": 4}]  # the paper's conv2

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.features(pixels))
        return logits


def build_network(
    backbone: BackboneConfig,
    class_count: int,
    checkpoint_path: Path | None = None,
    normalisation: Normalisation | None = None,
) -> ImageNetwork:
    """Build `backbone` with a new classifier. With a `class_count` of 0 it outputs embeddings.

    Without `checkpoint_path` the weights are random, ready to receive a saved state.
    `normalisation` overrides timm's record of the pretrained weights.
    """
    model: TimmModel
    frozen_stages = 0
    if backbone.model == "googlenet":
        model = GoogLeNet(class_count)
    elif backbone.model == "retfound_green":
        model = _build_retfound_green(backbone, class_count, checkpoint_path)
    else:
        model = _build_timm_model(backbone, class_count, checkpoint_path)
        frozen_stages = count_frozen_stages(backbone) if class_count else 0
    if normalisation:
        model.pretrained_cfg = model.pretrained_cfg | vars(normalisation)
    return ImageNetwork(model, frozen_stages)


def build_encoder(
    backbone: BackboneConfig,
    checkpoint_path: Path | None = None,
    normalisation: Normalisation | None = None,
) -> ImageNetwork:
    """Build `backbone` without a classifier, split into its frozen and trainable stages."""
    model = build_network(backbone, 0, checkpoint_path, normalisation).model
    return ImageNetwork(model, backbone.frozen_stages)


def count_frozen_stages(backbone: BackboneConfig) -> int:
    """Return the number of stages to freeze. Random weights are never frozen."""
    return backbone.frozen_stages if backbone.pretrained else 0


def _build_timm_model(
    backbone: BackboneConfig, class_count: int, checkpoint_path: Path | None
) -> TimmModel:
    name = backbone.model
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise UserError(
            f"timm has no model '{name}'. {format_suggestion(name, timm.list_models()[:2000])}"
        )
    options: dict[str, Any] = {"img_size": backbone.size} if _has_fixed_size(architecture) else {}
    if backbone.drop_path is not None:
        options["drop_path_rate"] = backbone.drop_path
    if class_count and backbone.pooling:
        options["global_pool"] = backbone.pooling
    has_floor_grid = isinstance(backbone, FloorGridBackbone) and architecture.startswith("swin")
    if has_floor_grid and architecture.startswith("swin_"):
        # Version 1 has a bias table per window size, which loading must resample only once.
        options["window_size"] = _round_swin_grid_down(timm.create_model(architecture, **options))
    if checkpoint_path:
        # Some of timm's vision transformers would read any file as a NumPy archive.
        overlay = {"file": str(checkpoint_path), "custom_load": checkpoint_path.suffix == ".npz"}
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    try:
        with _record_missing_keys() as missing_keys:
            model: TimmModel = timm.create_model(name, num_classes=class_count, **options)
    except Exception as error:  # each checkpoint format raises its own types
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"Could not build '{name}' with the weights {checkpoint_path} ({cause or repr(error)})."
            " Check that this model takes the backbone's `weights`, `size` and `pooling`."
        ) from error
    if unloaded_names := _list_unloaded_tensors(model, missing_keys):
        raise UserError(
            f"{checkpoint_path} does not hold the weights of '{name}': it lacks "
            f"{len(unloaded_names)} of its tensors, such as '{unloaded_names[0]}'. Check the "
            "backbone's `model` and `weights`."
        )
    if checkpoint_path and class_count:
        _zero_init_classifier(model.get_classifier())
    if has_floor_grid:
        _round_swin_grid_down(model)
    return model


def _round_swin_grid_down(model: TimmModel) -> list[tuple[int, int]]:
    """Give each stage the grid of a FloorGridBackbone, and return the stages' window sizes."""
    stages = model.layers if hasattr(model, "layers") else model.stages
    for index, stage in enumerate(stages):
        grid_size = tuple(side >> index for side in model.patch_embed.grid_size)
        for block in stage.blocks:
            block.set_input_size(grid_size, block.window_size)
    return [stage.blocks[0].window_size for stage in stages]


def _build_retfound_green(
    backbone: BackboneConfig, class_count: int, checkpoint_path: Path | None
) -> TimmModel:
    """Build RETFound Green. At another `size`, its position embeddings are resampled."""
    model: TimmModel = timm.create_model(
        RETFOUND_ARCHITECTURE,
        img_size=RETFOUND_INPUT_SIZE,
        num_classes=0,
        drop_path_rate=backbone.drop_path or 0,
    )
    if checkpoint_path is not None:
        _load_retfound_checkpoint(model, checkpoint_path)
    model.set_input_size(img_size=(backbone.size,) * 2)
    model.reset_classifier(class_count)
    # Passed to the constructor, average pooling would replace the trained final norm by a new one.
    model.global_pool = "avg"
    model.pretrained_cfg = model.pretrained_cfg | RETFOUND_NORMALISATION
    return model


def _load_retfound_checkpoint(model: nn.Module, checkpoint_path: Path) -> None:
    """Load the user's file, which must hold exactly the architecture's tensors."""
    try:
        state = load_state_dict(str(checkpoint_path), weights_only=True)
        actual_shapes = {name: tensor.shape for name, tensor in state.items()}
    except Exception as error:  # each checkpoint format raises its own types
        raise UserError(
            f"{checkpoint_path} is not a file of weights. Name retfoundgreen_statedict.pth, as "
            "released, in the backbone's `weights`."
        ) from error
    expected_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if mismatches := sorted(dict(expected_shapes.items() ^ actual_shapes.items())):
        raise UserError(
            f"{checkpoint_path} is not RETFound Green: {len(mismatches)} of its tensors are "
            f"missing, extra or of another shape, such as '{mismatches[0]}'. Name "
            "retfoundgreen_statedict.pth, as released, in the backbone's `weights`."
        )
    model.load_state_dict(state)


def _zero_init_classifier(classifier: nn.Module) -> None:
    """Zero a new classifier whose initial weights are large.

    timm scales EfficientNet's for 1,000 classes. With five, its first predictions are confident
    and wrong, and their gradients damage the pretrained layers.
    """
    if isinstance(classifier, nn.Linear) and classifier.weight.std() > MAX_CLASSIFIER_STD:
        nn.init.zeros_(classifier.weight)


@contextmanager
def _record_missing_keys() -> Iterator[set[str]]:
    """Collect the keys that modules created in the block do not find in a checkpoint.

    With a new classifier, timm loads non-strictly and reports none.
    """
    missing_keys: set[str] = set()
    with ExitStack() as hooks:

        def register_hook(_parent: nn.Module, _name: str, child: nn.Module | None) -> None:
            if child is not None:
                hooks.enter_context(
                    child.register_load_state_dict_post_hook(  # type: ignore[no-untyped-call]
                        lambda _, keys: missing_keys.update(keys.missing_keys)
                    )
                )

        hooks.enter_context(register_module_module_registration_hook(register_hook))
        yield missing_keys


def _list_unloaded_tensors(model: TimmModel, missing_keys: set[str]) -> list[str]:
    """Return the missing weights, except the classifier and the norm that `pooling` may add."""
    classifier_names = model.pretrained_cfg.get("classifier") or ()
    return [
        name
        for name, tensor in model.named_parameters()
        if name in missing_keys and tensor.ndim > 1 and not name.startswith(classifier_names)
    ]


def _has_fixed_size(architecture: str) -> bool:
    with torch.device("meta"):
        return "img_size" in inspect.signature(type(timm.create_model(architecture))).parameters


def _split_layers(model: nn.Module, frozen_stages: int) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return the frozen and the trainable layers of `model`, each in forward order."""
    if frozen_stages == 0:
        return [], [model]
    children = dict(model.named_children())
    match type(model).__name__:
        case "ConvNeXt":
            stem, head = ["stem"], ["norm_pre", "head"]
            stages = list(children["stages"].children())
        case "SwinTransformer":
            stem, head = ["patch_embed"], ["norm", "head"]
            stages = list(children["layers"].children())
        case "ResNet":
            stem, head = ["conv1", "bn1", "act1", "maxpool"], ["global_pool", "fc"]
            stages = [children[f"layer{index}"] for index in (1, 2, 3, 4)]
        case "EfficientNet":
            stem, head = ["conv_stem", "bn1"], ["conv_head", "bn2", "global_pool", "classifier"]
            stages = _group_blocks_by_stride(model)
        case family:
            raise UserError(
                "Stages can be frozen in ConvNeXt, Swin, ResNet and EfficientNet, not in "
                f"{family}. Set `frozen_stages: 0` for this backbone."
            )
    frozen_layers = [children[name] for name in stem] + stages[:frozen_stages]
    return frozen_layers, stages[frozen_stages:] + [children[name] for name in head]


def _group_blocks_by_stride(model: TimmModel) -> list[nn.Module]:
    """Join an EfficientNet's groups of blocks into stages that end at strides 4 to 32."""
    ends = [0, *(layer["stage"] for layer in model.feature_info if layer["reduction"] >= 4)]
    return [model.blocks[start:end] for start, end in pairwise(ends)]
