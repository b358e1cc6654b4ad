"""The plug-ins for one kind of data each. The core imports none of them."""
