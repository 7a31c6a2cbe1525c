"""The speaker, the batches that it reads and the two ways to run it."""

from refgen.models.batch import Batch
from refgen.models.speaker import Speaker, SpeakerConfig
from refgen.models.unrolling import Scored, Unrolling

__all__ = ["Batch", "Scored", "Speaker", "SpeakerConfig", "Unrolling"]
