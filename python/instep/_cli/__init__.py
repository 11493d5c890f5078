"""The subcommands of ``instep``. Importing this package imports no torch."""
