"""Reading a request: its state, its body or form, and the fields and inputs that those hold."""
