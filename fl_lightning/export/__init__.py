"""A trained model in a form that needs nothing of this project."""
