"""From a config to a run's objects. Every command builds them here."""
