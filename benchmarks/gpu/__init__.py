"""`headrace check-gpu`: everything that only a GPU can show, as one command."""
