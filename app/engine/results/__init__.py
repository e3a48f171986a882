"""What litesplit reports, as frozen data. Python callers get these objects, and the routes and commands their JSON."""
