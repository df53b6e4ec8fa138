"""Each family's tower and projector, from transformers' own modules. The text model is never made.

A tower's attributes have the names of transformers' whole model, so its tensors have the checkpoint's names.
Importing transformers' model classes takes seconds, so each is imported only when its tower is made.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from kvrelay.core.images.layouts import ImageLayout

_TILES_AT_ONCE = 4  # Bounds the working memory, whatever a picture's size.


class Features(NamedTuple):
    embeddings: Tensor  # [tokens, width]
    grid: tuple[int, int] = (0, 0)  # As `wire.Image.grid`.


class Tower(nn.Module, ABC):
    image_processor: ClassVar[str]  # transformers' class. Those that do not end in Pil need torchvision.
    has_tiles: ClassVar[bool] = False  # The prompt then has other tokens between a picture's own.

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config  # transformers' config of the whole model.

    @classmethod
    def width(cls, config: Any) -> int:
        return int(config.text_config.hidden_size)

    @abstractmethod
    def shared_settings(self, processor: Any, layout: ImageLayout) -> dict[str, tuple[Any, Any]]:
        """What the processor and the tower must agree on, with the processor's value first."""

    @abstractmethod
    def forward(self, inputs: Any) -> Features:
        """From what the image processor made of one picture, which is on the host."""

    def _pixels(self, values: Tensor) -> Tensor:
        weight = next(self.parameters())
        return values.to(weight.device, weight.dtype)

    def _vision_model(self) -> Any:
        return transformers.AutoModel.from_config(self.config.vision_config, attn_implementation="sdpa")


class _Idefics3(Tower):
    image_processor = "Idefics3ImageProcessorPil"
    has_tiles = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_model = self._vision_model()
        self.connector = self._connector()

    def shared_settings(self, processor: Any, layout: ImageLayout) -> dict[str, tuple[Any, Any]]:
        side = processor.max_image_size["longest_edge"]
        across = layout.largest_size[0] // side
        tiles = across**2 + 1 if across > 1 else 1
        tokens = (side // self.config.vision_config.patch_size // self.config.scale_factor) ** 2
        return {"a tile's tokens": (layout.expand(*layout.largest_size).num_embeddings // tiles, tokens)}

    def forward(self, inputs: Any) -> Features:
        """A picture's tiles are all of one size, so none is padded."""
        groups = inputs["pixel_values"][0].split(_TILES_AT_ONCE)
        parts = [self.connector(self.vision_model(self._pixels(tiles)).last_hidden_state) for tiles in groups]
        return Features(torch.cat(parts).flatten(0, 1))

    def _connector(self) -> nn.Module:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        return Idefics3Connector(self.config)


class _SmolVlm(_Idefics3):
    image_processor = "SmolVLMImageProcessorPil"

    def _connector(self) -> nn.Module:
        from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector

        return SmolVLMConnector(self.config)


class _Gemma3(Tower):
    image_processor = "Gemma3ImageProcessorPil"

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__(config)
        config.vision_config.vision_use_head = False  # The projector does not read SigLIP's pooled output.
        self.vision_tower = self._vision_model()
        self.multi_modal_projector = Gemma3MultiModalProjector(config)

    def shared_settings(self, processor: Any, layout: ImageLayout) -> dict[str, tuple[Any, Any]]:
        size = processor.size["height"], processor.size["width"]
        return {
            "a picture's size": (size, (self.config.vision_config.image_size,) * 2),
            "a picture's tokens": (layout.most_tokens, self.config.mm_tokens_per_image),
        }

    def forward(self, inputs: Any) -> Features:
        patches = self.vision_tower(self._pixels(inputs["pixel_values"])).last_hidden_state
        return Features(self.multi_modal_projector(patches).flatten(0, 1))


class _Gemma4(Tower):
    image_processor = "Gemma4ImageProcessorPil"

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__(config)
        self.vision_tower = self._vision_model()
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)

    def shared_settings(self, processor: Any, layout: ImageLayout) -> dict[str, tuple[Any, Any]]:
        names = ("patch_size", "pooling_kernel_size")
        return {name: (getattr(processor, name), getattr(self.config.vision_config, name)) for name in names}

    def forward(self, inputs: Any) -> Features:
        """Without the processor's padding, attention needs no mask."""
        is_real = inputs["image_position_ids"][0, :, 0] >= 0
        device = next(self.parameters()).device  # The tower rescales the pixels before it rounds them.
        patches, places = (inputs[name][:, is_real].to(device) for name in ("pixel_values", "image_position_ids"))
        return Features(self.embed_vision(self.vision_tower(patches, places).last_hidden_state))


class _Qwen(Tower):
    image_processor = "Qwen2VLImageProcessorPil"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.visual = self._vision_model()

    def shared_settings(self, processor: Any, layout: ImageLayout) -> dict[str, tuple[Any, Any]]:
        vision = self.config.vision_config
        return {
            "patch_size": (processor.patch_size, vision.patch_size),
            "temporal_patch_size": (processor.temporal_patch_size, vision.temporal_patch_size),
            "merge_size": (processor.merge_size, vision.spatial_merge_size),
        }

    def forward(self, inputs: Any) -> Features:
        patches, grid = self._pixels(inputs["pixel_values"]), inputs["image_grid_thw"]
        output = self.visual(patches, grid_thw=grid.to(patches.device))
        _, rows, columns = (grid[0] // self.config.vision_config.spatial_merge_size).tolist()
        return Features(torch.cat([output.pooler_output, *output.get("deepstack_features", ())], 1), (rows, columns))


class _QwenWithDeepStack(_Qwen):
    """Some of the tower's layers each give features for one of the text model's first layers."""

    @classmethod
    def width(cls, config: Any) -> int:
        return super().width(config) * (1 + len(config.vision_config.deepstack_visual_indexes))


TOWERS: dict[str, type[Tower]] = {
    "idefics3": _Idefics3,
    "smolvlm": _SmolVlm,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QwenWithDeepStack),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _Qwen),
}
