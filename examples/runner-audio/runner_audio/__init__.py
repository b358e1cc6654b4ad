"""An example plug-in for runner: classifying WAV files. See docs/plugins.md."""
