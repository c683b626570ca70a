"""All that a checkpoint needs to run. The modules are flat siblings so that they can travel with it."""

# Importing transformers sets off the registration, which must not find one of these modules half imported.
import transformers  # noqa: F401
