"""The optimiser step, its engines and the devices that they run on."""
