"""The generator, the discriminator and their heads."""
