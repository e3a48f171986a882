"""litesplit. This package is private: the public surface is the routes and the command."""

__version__ = "0.1.0"
