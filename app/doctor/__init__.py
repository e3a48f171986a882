"""The checks of `litesplit doctor`: what is installed, and whether each kernel and tier gives LiteRT's answers."""
