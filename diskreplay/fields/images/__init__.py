"""Codecs for 8-bit images: JPEG, video, and a lossless predictor."""
