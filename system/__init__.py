"""The interface to the operating system: output files, mapping, direct I/O, child processes, cores and memory."""
