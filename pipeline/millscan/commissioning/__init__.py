"""Commissioning: checks of a site's settings, cameras and connections, without starting a run."""
