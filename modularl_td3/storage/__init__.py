"""What is kept on the disk: atomic writes, the file formats, and their versions."""
