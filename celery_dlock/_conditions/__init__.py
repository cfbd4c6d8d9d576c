"""One module for each thing, besides its keys, that a call can depend on."""
