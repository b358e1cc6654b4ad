"""One config in, one result out."""
