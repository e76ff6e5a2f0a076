"""From any array or buffer spec to one descriptor."""
