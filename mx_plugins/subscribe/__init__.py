"""Reading versions: finding them, planning the reads and installing the result."""
