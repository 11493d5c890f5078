"""``instep run --elastic``: a default process group whose members change.

Each host's launcher keeps a store, and copies the other launchers' news into it (``hosts``). A rank
reads and writes only there (``link``). Ranks agree on the members (``membership``), connect
(``connection``), and carry on behind the same group object (``group``).
"""
