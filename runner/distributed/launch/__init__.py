"""Starting several processes for one piece of work, or joining those that a launcher started."""
