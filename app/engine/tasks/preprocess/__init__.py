"""From a picture, a recording, a text or arrays to a model's inputs. It needs no torch."""
