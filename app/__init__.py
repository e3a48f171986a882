"""litesplit. This package is private: the public surface is the routes and the command."""
