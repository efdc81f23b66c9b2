"""Files that any task may write, a ps task too."""
