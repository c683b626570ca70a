"""All that a checkpoint needs to run. The modules are flat siblings so that they can travel with it."""
