"""The command line: one file per subcommand, which parses, calls one function and renders the result."""
