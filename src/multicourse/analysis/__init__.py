"""Looking inside encoders: probes, and the similarity of layers."""
