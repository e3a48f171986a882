"""From a file's bytes to a picture, sound, text or arrays. `formats` lists the formats. It knows no model."""
