"""Both exports without AWS: a process pool runs the engine's steps and writes to an output directory."""
