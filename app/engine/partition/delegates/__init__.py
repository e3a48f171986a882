"""The rules by which mobile GPU delegates take or refuse a node, and the remedies."""
