"""Which protocol and chunk size a message gets."""
