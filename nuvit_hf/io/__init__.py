"""Users' files to arrays and metadata, and back."""
