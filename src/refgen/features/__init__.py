"""From photos to cached features: image loading, crops, backbones and the cache."""
