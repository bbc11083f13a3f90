"""One module for each command: options in, a result out."""
