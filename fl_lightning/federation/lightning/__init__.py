"""Running what users write for Lightning, their modules' hooks and callbacks, in a federation."""
