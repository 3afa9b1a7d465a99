"""The jobs of `wide.py`. Importing a module registers its jobs."""
