"""The speaker, listener and reinforcer, the batches that they read, and the two ways to run the speaker."""

from refgen.models.batch import Batch
from refgen.models.config import SpeakerConfig
from refgen.models.speaker import Speaker
from refgen.models.unrolling import Scored, Unrolling

__all__ = ["Batch", "Scored", "Speaker", "SpeakerConfig", "Unrolling"]
