"""The plug-ins for other libraries, with one package for each."""
