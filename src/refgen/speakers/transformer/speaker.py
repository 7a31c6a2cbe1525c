"""The transformer speaker, which attends to the target, the photo and the other objects."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from refgen.features.products import speed_up_linear_layers
from refgen.speakers.base import Speaker
from refgen.speakers.transformer.config import TransformerConfig
from refgen.speakers.transformer.decoder import Decoder
from refgen.speakers.transformer.fixed_shapes import FixedShapes
from refgen.speakers.transformer.prefix_tree import PrefixTree
from refgen.speakers.transformer.scene_encoder import SceneEncoder
from refgen.speakers.unrolling import Unrolling


class TransformerSpeaker(Speaker[TransformerConfig]):
    """An encoder-decoder transformer of width `embedding_size`, with feed-forward layers of width `hidden_size`."""

    @classmethod
    def feature_blocks(cls, config: TransformerConfig) -> Sequence[str]:
        """Name the default vectors, and the other objects and the patches if `config` asks for them."""
        names = list(super().feature_blocks(config))
        if config.max_objects:
            names += ["objects", "object_locations", "object_mask"]
            if config.labels:
                names.append("object_labels")
        if config.patches:
            names.append("patches")
        return names

    @classmethod
    def check(cls, config: TransformerConfig) -> None:
        """Refuse settings that a transformer cannot be built from."""
        super().check(config)
        config.require_equal_heads()

    def build(self) -> None:
        """Create the scene's encoder and the decoder."""
        self.scene = SceneEncoder(self.config, self.widths)
        self.decoder = Decoder(self.config, self.vocabulary_size, patches="patches" in self.widths)
        speed_up_linear_layers(self)

    def block_weights(self) -> dict[str, list[Tensor]]:
        """Return each block's projection. The patches' gates come before theirs, since only those switch them off."""
        weights: dict[str, list[Tensor]] = {name: [weight] for name, weight in self.scene.inputs.items()}
        if "patches" in weights:
            weights["patches"].insert(0, self.decoder.patch_gates)
        return weights

    def visual_parameters(self) -> Iterable[nn.Parameter]:
        """Return the blocks' projections, and the listener's if there is one."""
        return [*self.scene.inputs.values(), *super().visual_parameters()]

    def unroll(self, features: dict[str, Tensor], expected: Tensor | None = None) -> Unrolling:
        """Encode a batch's scenes, as `Speaker.unroll` describes, for the engine that the settings choose."""
        uses_tree = self.config.uses_tree(features["location"].device)
        memory = self.decoder.prefill(self.scene(features, skip_padding=uses_tree))
        engine = PrefixTree if uses_tree else FixedShapes
        return engine(self.decoder, memory, self.config.max_length)
