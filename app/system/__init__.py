"""What litesplit asks of the operating system: processes, memory and threads."""
