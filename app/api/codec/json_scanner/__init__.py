"""Reading a large JSON body without an object for each value. Only `parsing` and `tensors` import it."""
