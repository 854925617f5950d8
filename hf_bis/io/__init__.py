"""Output that any layer needs: whole files, tables, cards and commits to the Hub."""
