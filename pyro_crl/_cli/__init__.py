"""The ``pyro-crl`` command. Only the module of the chosen subcommand imports torch."""
