"""What `import litesplit` offers. Only the names that the top-level package exports are public."""
