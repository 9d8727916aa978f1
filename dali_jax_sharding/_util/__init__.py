"""Small helpers that several folders share. They import nothing from those folders."""
